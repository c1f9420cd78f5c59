"""The 4- and 6-bit floats of safetensors, which it packs from the lowest bit of each byte on."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from refold.storage.blob import Blob
from refold.tensors.arrays import cast
from refold.tensors.codec import DType, Scalar
from refold.tensors.index import Array, Index, cover, pick, positions
from refold.tensors.tensor import Shape, Tensor


@dataclass(frozen=True, eq=False)
class SubByte(Scalar):
    """In memory, each value takes a byte."""

    width: int

    @property
    def value_bits(self) -> int:
        return self.width


SUB_BYTE = {
    codec.name: codec
    for codec in (
        SubByte("F4", 2.0**-2, np.dtype(ml_dtypes.float4_e2m1fn), 4),
        SubByte("F6_E2M3", 2.0**-4, np.dtype(ml_dtypes.float6_e2m3fn), 6),
        SubByte("F6_E3M2", 2.0**-3, np.dtype(ml_dtypes.float6_e3m2fn), 6),
    )
}


class BitPacked(Tensor):
    __slots__ = ("blob",)
    codec: SubByte

    def __init__(self, blob: Blob, shape: Shape, codec: SubByte) -> None:
        super().__init__(shape, codec)
        self.blob = blob

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        span, bits = cover(cols), self.codec.value_bits
        codes = np.empty((len(rows), len(span)), np.uint8)
        for out, row in zip(codes, positions(rows).tolist(), strict=True):
            first = (row * self.cols + span.start) * bits
            data = self.blob.read(first // 8, -(-(first % 8 + len(span) * bits) // 8))
            stream = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
            each = stream[first % 8 :][: len(span) * bits].reshape(-1, bits)
            out[:] = np.packbits(each, axis=1, bitorder="little")[:, 0]
        return cast(pick(codes.view(self.codec.dtype), 1, cols, span.start), dtype)
