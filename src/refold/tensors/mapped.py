"""A function of each value, with its inverse."""

from collections.abc import Callable

import numpy as np

from refold.tensors.arrays import cast
from refold.tensors.codec import F64, DType
from refold.tensors.index import Array, Index
from refold.tensors.tensor import Tensor

Function = Callable[[Array], Array]


class Mapped(Tensor):
    """Worked out in float64, and rounded only when it is read."""

    __slots__ = ("base", "function", "inverse")

    def __init__(self, base: Tensor, function: Function, inverse: Function) -> None:
        super().__init__(base.shape, base.codec)
        self.base, self.function, self.inverse = base, function, inverse

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        with np.errstate(all="ignore"):
            return cast(self.function(self.base.read(rows, cols, F64.dtype)), dtype)

    def could_be(self, original: Tensor) -> bool:
        """Return whether the base is what a float32 library would have made of `original`."""
        remade = Mapped(original, self.inverse, self.function).array(F64.dtype)
        return bool(np.allclose(remade, self.base.array(F64.dtype), rtol=2.0**-22, atol=0))


def map_values(tensor: Tensor, function: Function, inverse: Function) -> Tensor:
    if isinstance(tensor, Mapped) and tensor.inverse is function:
        return tensor.base
    return Mapped(tensor, function, inverse)
