"""A tensor times a constant."""

import math

import numpy as np

from refold.tensors.arrays import cast
from refold.tensors.codec import F32, DType
from refold.tensors.index import Array, Index
from refold.tensors.tensor import Tensor


class Scaled(Tensor):
    """Multiplied in float32, and rounded only when it is read."""

    __slots__ = ("base", "factor")

    def __init__(self, base: Tensor, factor: float) -> None:
        super().__init__(base.shape, base.codec)
        self.base, self.factor = base, factor

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        return cast(self.base.read(rows, cols, F32.dtype) * np.float32(self.factor), dtype)


def scale_tensor(tensor: Tensor, factor: float) -> Tensor:
    """Return the tensor times `factor`. Reciprocals cancel, so that a copy keeps its bytes."""
    if isinstance(tensor, Scaled):
        return scale_tensor(tensor.base, tensor.factor * factor)
    return tensor if math.isclose(factor, 1, rel_tol=1e-12) else Scaled(tensor, factor)
