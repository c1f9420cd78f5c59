"""Ternary students: codes of -1, 0 and +1, with one scale for each group along a row."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from refold.tensors.arrays import count_non_finite
from refold.tensors.codec import F32, I8, BlockCodec, Codec, DType, Plane
from refold.tensors.codecs.ggml import codec_named
from refold.tensors.index import Array

METHODS = ("absmax", "absmean")
TQ_TYPES = (codec_named("TQ1_0"), codec_named("TQ2_0"))
TQ_BLOCK = 256


@dataclass(frozen=True, eq=False)
class Ternary(BlockCodec):
    """Scales are values of f16, so that packing a new student into `container` rounds nothing."""

    container: Codec  # one of TQ_TYPES
    group_size: int
    method: str  # how `encode` chooses a scale

    def decode(self, planes: Mapping[str, Array], shape: tuple[int, int], dtype: DType) -> Array:
        groups = planes["codes"].reshape(-1, self.group_size)
        return np.asarray(groups * planes["scales"].reshape(-1, 1)).reshape(shape)

    def encode(self, values: Array, plane: str) -> Array:
        """Return a plane. With `absmax` and groups of 256, it is that of ggml's encoder."""
        sizes = np.abs(values).reshape(-1, self.group_size)
        if self.method == "absmax":
            scales = sizes.max(axis=1, keepdims=True)
        else:
            scales = sizes.mean(axis=1, keepdims=True, dtype=np.float64).astype(np.float32)
        with np.errstate(all="ignore"):
            if plane == "scales":
                return np.asarray(scales.astype(np.float16), np.float32).reshape(len(values), -1)
            kept = (sizes * (1 / scales) >= 0.5).reshape(values.shape)
        return np.asarray((kept & (values > 0)).view(np.int8) - (kept & (values < 0)).view(np.int8))

    def overflows(self, encoded: Array, plane: str) -> int:
        return self.group_size * count_non_finite(encoded) if plane == "scales" else 0


def ternary(container: Codec, group_size: int, method: str = METHODS[0]) -> Ternary:
    planes = {
        "codes": Plane(I8, (1, group_size), group_size),
        "scales": Plane(F32, (1, group_size)),
    }
    name = f"{container.name}/g{group_size}"
    error = container.error if group_size <= TQ_BLOCK else 0.99  # absmax keeps little of a long run
    return Ternary(name, error, planes, container, group_size, method)
