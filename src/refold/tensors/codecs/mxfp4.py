"""MXFP4: 32 E2M1 codes, two to a byte with the first in the low nibble, and one E8M0 scale."""

from collections.abc import Mapping

import numpy as np

from refold.tensors.arrays import bits
from refold.tensors.codec import BF16, F32, U8, BlockCodec, Codec, DType, Plane
from refold.tensors.index import Array

BLOCK = 32


class _Mxfp4(BlockCodec):
    def exact_in(self, other: Codec) -> bool:
        return other == BF16 or super().exact_in(other)

    def decode(self, planes: Mapping[str, Array], shape: tuple[int, int], dtype: DType) -> Array:
        from refold.tensors.codecs.mxfp4_kernels import decode_into

        out = np.empty(shape, dtype if dtype == BF16.dtype else F32.dtype)
        decode_into(planes["blocks"], planes["scales"], out)
        return out

    def transposes_into(self, dtype: DType) -> bool:
        return dtype in (BF16.dtype, F32.dtype)

    def decode_transposed(self, planes: Mapping[str, Array], first: int, out: Array) -> None:
        from refold.tensors.codecs.mxfp4_kernels import decode_columns_into

        decode_columns_into(planes["blocks"], planes["scales"], first, out)

    def encode(self, values: Array, plane: str) -> Array:
        from refold.tensors.codecs.fp8_kernels import block_peaks
        from refold.tensors.codecs.mxfp4_kernels import fill_codes

        # The scale that puts a block's largest magnitude in [4, 8).
        exponents = bits(block_peaks(values, 1, BLOCK)) >> 23
        scales = np.asarray(np.maximum(exponents, 2) - 2, np.uint8)
        if plane == "scales":
            return scales
        codes = np.empty((len(values), values.shape[1] // 2), np.uint8)
        fill_codes(values, scales, codes)
        return codes


MXFP4 = _Mxfp4(
    "MXFP4",
    error=0.2,
    planes={"blocks": Plane(U8, (1, BLOCK), BLOCK // 2), "scales": Plane(U8, (1, BLOCK))},
)
