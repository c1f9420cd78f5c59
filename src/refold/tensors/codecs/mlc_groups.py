"""MLC's group quantization: symmetric codes packed into 32-bit words, and a scale per group."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from refold.tensors.arrays import cast
from refold.tensors.codec import BF16, F16, F32, U32, BlockCodec, Codec, DType, Plane, Scalar
from refold.tensors.index import Array

WORDS, SCALES = "q_weight", "q_scale"
_WORDS_IN_A_GROUP = 4


@dataclass(frozen=True, eq=False)
class GroupCodec(BlockCodec):
    """It rounds to `precision` wherever MLC does. A row's last group may be short."""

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
        from refold.tensors.codecs.mlc_kernels import fill_values

        scales = cast(planes[SCALES], F32.dtype).ravel()
        values = np.empty(len(scales) * self.block(1), np.float32)
        fill_values(planes[WORDS].ravel(), scales, values, width=self.code_bits)
        return cast(values.reshape(shape[0], -1), self.precision.dtype)[:, : shape[1]]

    def encode(self, values: Array, plane: str) -> Array:
        from refold.tensors.codecs import mlc_kernels as kernels
        from refold.tensors.codecs.field_streams import pack_fields
        from refold.tensors.codecs.fp8_kernels import block_peaks

        values, form = (
            self._to_bf16(values),
            {"width": self.code_bits, "in_f16": self.precision == F16},
        )
        scales = block_peaks(values, 1, self.block(1))
        kernels.peaks_to_scales(scales, **form)
        scales = self._to_bf16(scales)
        if plane == SCALES:
            return cast(scales, self.precision.dtype)
        if short := -values.shape[1] % self.block(1):  # padding is code 0
            values = np.pad(values, ((0, 0), (0, short)), constant_values=-np.inf)
        codes = np.empty(values.shape, np.uint8)
        kernels.fill_codes(values, scales, codes, **form)
        if self.code_bits == 4:
            return pack_fields(codes, 4).view(np.uint32).reshape(len(values), -1)
        words = np.empty((len(values), scales.shape[1] * _WORDS_IN_A_GROUP), np.uint32)
        kernels.pack_threes(codes, words)
        return words

    def _to_bf16(self, values: Array) -> Array:
        """Round to bfloat16 if MLC would. It does so only for weights and scales."""
        return cast(cast(values, BF16.dtype), F32.dtype) if self.precision == BF16 else values


def _codec(code_bits: int, precision: Scalar, error: float) -> GroupCodec:
    block = (1, 32 // code_bits * _WORDS_IN_A_GROUP)
    planes = {WORDS: Plane(U32, block, _WORDS_IN_A_GROUP), SCALES: Plane(precision, block)}
    return GroupCodec(f"Q{code_bits}{precision.name}", error, planes, code_bits, precision)


Q4F16 = _codec(4, F16, 0.15)
Q4BF16 = _codec(4, BF16, 0.15)
Q4F32 = _codec(4, F32, 0.15)
Q3F16 = _codec(3, F16, 0.33)
