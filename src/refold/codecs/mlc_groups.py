"""MLC's group quantization: symmetric codes packed into 32-bit words, and a scale per group."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from refold.lazy.arrays import bits, cast
from refold.lazy.codec import BF16, F16, F32, U32, BlockCodec, Codec, DType, Plane, Scalar
from refold.lazy.index import Array

WORDS, SCALES = "q_weight", "q_scale"
_WORDS_IN_A_GROUP = 4


@dataclass(frozen=True, eq=False)
class GroupCodec(BlockCodec):
    """Every step rounds to `precision`, as it does in MLC. A row's last group may be short."""

    code_bits: int
    precision: Scalar

    @property
    def zero_code(self) -> int:
        return (1 << self.code_bits - 1) - 1

    def fits(self, cols: int) -> bool:
        return True

    def exact_in(self, other: Codec) -> bool:
        return self.precision.exact_in(other)

    def decode(self, planes: Mapping[str, Array], shape: tuple[int, int], dtype: DType) -> Array:
        from refold.codecs.mlc_kernels import UNPACK

        scales = cast(planes[SCALES], F32.dtype).ravel()
        values = np.empty(len(scales) * self.block(1), np.float32)
        UNPACK[self.code_bits](planes[WORDS].ravel(), scales, values)
        return cast(values.reshape(shape[0], -1), self.precision.dtype)[:, : shape[1]]

    def encode(self, values: Array, plane: str) -> Array:
        from refold.codecs.mlc_kernels import PACK, choose_codes, largest_magnitudes

        largest = largest_magnitudes(bits(self._grouped(values, 0))).view(np.float32)
        scales = cast(self._rounded(largest) / np.float32(self.zero_code), self.precision.dtype)
        if plane == SCALES:
            return scales.reshape(len(values), -1)
        codes = choose_codes(
            self._grouped(self._rounded(values), -np.inf),  # padding gets the lowest code
            cast(scales, F32.dtype),
            np.float32(self.zero_code),
            self.precision == F16,  # for bfloat16, MLC divides in float32
        )
        return PACK[self.code_bits](codes.ravel()).reshape(len(values), -1)

    def _rounded(self, values: Array) -> Array:
        return cast(cast(values, self.precision.dtype), F32.dtype)

    def _grouped(self, values: Array, padding: float) -> Array:
        group = self.block(1)
        if short := -values.shape[1] % group:
            values = np.pad(values, ((0, 0), (0, short)), constant_values=padding)
        return values.reshape(-1, group)


def _codec(code_bits: int, precision: Scalar, error: float) -> GroupCodec:
    block = (1, 32 // code_bits * _WORDS_IN_A_GROUP)
    planes = {WORDS: Plane(U32, block, _WORDS_IN_A_GROUP), SCALES: Plane(precision, block)}
    return GroupCodec(f"Q{code_bits}{precision.name}", error, planes, code_bits, precision)


Q4F16 = _codec(4, F16, 0.15)
Q4BF16 = _codec(4, BF16, 0.15)
Q4F32 = _codec(4, F32, 0.15)
Q3F16 = _codec(3, F16, 0.33)
