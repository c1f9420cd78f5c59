"""NVFP4: E2M1 codes, an E4M3 scale for each group of them, and one float for the whole matrix."""

from dataclasses import dataclass

import numpy as np

from refold.tensors.codec import E2M1_VALUES, F8_E4M3, F32, U8, Codec, DType, Scalar
from refold.tensors.codecs.bit_fields import BitFields
from refold.tensors.codecs.nearest import Levels, Nearest, SharedPeak, planes_of, round_to
from refold.tensors.codecs.scaled import Scaled, Scaling
from refold.tensors.computed import Computed
from refold.tensors.index import Array, Index
from refold.tensors.leaves import InMemory
from refold.tensors.tensor import Tensor

GROUP = 16
NVFP4 = Codec("NVFP4", 0.15)
_LEVELS = Levels(NVFP4.name, NVFP4.error, 4, 6, U8)
_LARGEST_CODE, _LARGEST_SCALE = np.float32(6), np.float32(448)
_E2M1 = InMemory(E2M1_VALUES)


def decode_weight(
    name: str, packed: Tensor, local: Tensor, overall: Tensor, *, divides: bool, group: int = GROUP
) -> Tensor:
    """Return the weight. Formats differ on whether `overall` divides the scales or multiplies."""

    def scales(rows: Index, cols: Index, dtype: DType) -> Array:
        combine = np.divide if divides else np.multiply
        with np.errstate(all="ignore"):
            values = combine(local.read(rows, cols, F32.dtype), overall.array(F32.dtype).ravel())
        return np.asarray(values)

    scaling = Scaling((1, group), Computed(local.shape, F32, scales), levels=_E2M1)
    return Scaled(name, NVFP4, BitFields(packed, 4, 2 * packed.cols), scaling)


@dataclass(frozen=True, eq=False)
class Nvfp4(Nearest):
    """The encoder. It follows compressed-tensors if `model_type` is set, and otherwise ModelOpt."""

    model_type: Scalar | None = None

    def overall(self) -> Array:
        """Return the matrix's float, which gives the group with its peak the largest scale."""
        assert self.peak
        peak, span = self.peak.value(), _LARGEST_CODE * _LARGEST_SCALE
        if self.model_type is None:
            return np.where(peak > 0, peak / span, np.float32(1))
        with np.errstate(all="ignore"):
            gain = round_to(round_to(1 / peak, self.model_type) * span, self.model_type)
        return np.where(np.isfinite(gain), gain, np.float32(1))

    def overall_tensor(self) -> Tensor:
        return Computed((1,), F32, lambda *_: self.overall()[None])

    def scales(self, values: Array) -> Array:
        peaks = self.group_peaks(values)
        if self.model_type is None:
            scales = np.where(peaks > 0, peaks / (_LARGEST_CODE * self.overall()), np.float32(1))
            return round_to(np.clip(scales, 2.0**-9, _LARGEST_SCALE), F8_E4M3)
        scales = self.overall() * round_to(peaks / _LARGEST_CODE, self.model_type)
        scales = round_to(np.minimum(scales, _LARGEST_SCALE), F8_E4M3)
        return np.where(scales == 0, np.float32(0.125), scales)

    def divisors(self, scales: Array) -> Array:
        return np.asarray(scales / self.overall() if self.model_type else scales * self.overall())


def encoder(peak: SharedPeak, model_type: Scalar | None, group: int = GROUP) -> Nvfp4:
    planes = planes_of(_LEVELS, (1, group), F8_E4M3)
    return Nvfp4(NVFP4.name, NVFP4.error, planes, _LEVELS, F32, peak, model_type=model_type)
