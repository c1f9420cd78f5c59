"""FP8 codes with scales. E4M3 in blocks of 128 x 128 is also written."""

from collections.abc import Mapping
from functools import cache

import numpy as np

from refold.tensors.arrays import bits
from refold.tensors.codec import F8_E4M3, F32, BlockCodec, Codec, DType, Plane
from refold.tensors.codecs.scaled import Block, scaled_values
from refold.tensors.index import Array

SIDE = 128
BLOCK = (SIDE, SIDE)
_LARGEST = np.float32(448)
_LEAST_PEAK = np.float32(2.0**-100)  # keeps a block's gain finite


class _BlockFp8(BlockCodec):
    def fits(self, cols: int) -> bool:
        return True

    def decode(self, planes: Mapping[str, Array], shape: tuple[int, int], dtype: DType) -> Array:
        bands, groups = (np.arange(size) // SIDE for size in shape)
        return scaled_values(planes["codes"], planes["scales"], bands, groups, dtype)

    def encode(self, values: Array, plane: str) -> Array:
        from refold.tensors.codecs.fp8_kernels import block_peaks, round_to_e4m3

        peaks = block_peaks(values, *BLOCK)
        # The order of these operations is transformers', so that the bytes are the same.
        gains = np.where(peaks > 0, 1 / np.maximum(peaks, _LEAST_PEAK) * _LARGEST, np.float32(1))
        if plane == "scales":
            return 1 / gains
        codes = np.empty(values.shape, F8_E4M3.dtype)
        round_to_e4m3(values, gains, bits(codes), side=SIDE)
        return codes


BLOCK_FP8 = _BlockFp8(
    "FP8_E4M3_BLOCK",
    F8_E4M3.error,
    planes={"codes": Plane(F8_E4M3, (1, 1)), "scales": Plane(F32, BLOCK)},
)


@cache
def _decoded_only(codes: Codec) -> Codec:
    return Codec(codes.name.replace("F8", "FP8"), codes.error)


def fp8_codec(codes: Codec, block: Block) -> Codec:
    return BLOCK_FP8 if (codes, block) == (F8_E4M3, BLOCK) else _decoded_only(codes)
