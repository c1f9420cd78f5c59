"""Tensors whose values are worked out from those of others."""

from collections.abc import Callable, Sequence

import numpy as np

from refold.basics.errors import RefoldError
from refold.tensors.arrays import bits, cast
from refold.tensors.cast_losses import count_cast, count_decoding
from refold.tensors.codec import F32, Codec, DType, Scalar
from refold.tensors.index import Array, Index
from refold.tensors.leaves import Stored
from refold.tensors.tensor import Planes, Shape, Tensor, tiles
from refold.tensors.views import Concat, Reshaped, Take, Transposed

CHUNK = 2**20  # values worked on at once, which bounds the temporaries of any formula


class Computed(Tensor):
    """`compute(rows, cols, dtype)` on a bounded band of rows at a time.

    It may return any type; the result is then rounded to `dtype`. `codec` is the type that the
    values came from, or would be stored in.
    """

    __slots__ = ("band", "compute")

    def __init__(
        self,
        shape: Shape,
        codec: Codec,
        compute: Callable[[Index, Index, DType], Array],
        *,
        cost: int = 1,
    ) -> None:
        """`cost` is how many values are read for each that is returned."""
        super().__init__(shape, codec)
        self.compute, self.band = compute, max(1, CHUNK // cost)

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        step = max(1, self.band // len(cols))
        if len(rows) <= step:
            return cast(self.compute(rows, cols, dtype), dtype)
        out = np.empty((len(rows), len(cols)), dtype)
        for start in range(0, len(rows), step):
            band = slice(start, start + step)
            out[band] = cast(self.compute(rows[band], cols, dtype), dtype)
        return out


class Cast(Tensor):
    """A tensor rounded to a float type. Overflows, underflows and NaNs are counted."""

    __slots__ = ("base", "name", "source_type")
    codec: Scalar

    def __init__(self, base: Tensor, codec: Scalar, name: str) -> None:
        super().__init__(base.shape, codec)
        self.base, self.name = base, name
        # A computed value may be finer than its tensor's type, and must be rounded only once.
        own = base.codec.value_type
        self.source_type = own if own.itemsize > 2 or is_stored(base) else F32.dtype

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        if self.base.codec.quantized:
            values = self.base.read(rows, cols, self.codec.dtype)
            count_decoding(self.name, values)
        else:
            source = self.base.read(rows, cols, self.source_type)
            values = cast(source, self.codec.dtype)
            count_cast(self.name, source, values)
        return cast(values, dtype)

    @property
    def seams(self) -> Sequence[int]:
        return self.base.seams

    @property
    def column_major(self) -> bool:
        return self.base.column_major


def is_stored(tensor: Tensor) -> bool:
    """Return whether the values come from a file with no arithmetic on the way."""
    while isinstance(tensor, Take | Transposed | Reshaped):
        tensor = tensor.base
    if isinstance(tensor, Concat):
        return all(map(is_stored, tensor.parts))
    return isinstance(tensor, Stored)


class LateCast(Cast):
    """A tensor that is rounded to its type only if it is read in it. A quantizer gets all of it."""

    __slots__ = ()

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        if dtype == self.codec.dtype:
            return super().read(rows, cols, dtype)
        return self.base.read(rows, cols, dtype)


class Shifted(Tensor):
    """A tensor plus a constant, added in float32 and rounded only when it is read."""

    __slots__ = ("amount", "base")

    def __init__(self, base: Tensor, amount: float) -> None:
        super().__init__(base.shape, base.codec)
        self.base, self.amount = base, amount

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        return cast(self.base.read(rows, cols, F32.dtype) + np.float32(self.amount), dtype)


def shift(tensor: Tensor, amount: float) -> Tensor:
    if isinstance(tensor, Shifted):
        return shift(tensor.base, tensor.amount + amount)
    return Shifted(tensor, amount) if amount else tensor


class Replicated(Tensor):
    """Copies of one tensor. Reading it fails if they differ."""

    __slots__ = ("copies", "name")

    def __init__(self, copies: Sequence[Tensor], name: str) -> None:
        super().__init__(copies[0].shape, copies[0].codec)
        self.copies, self.name = copies, name

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        exact = self.codec.value_type
        first = self.copies[0].read(rows, cols, exact)
        for number, copy in enumerate(self.copies[1:], 1):
            if not np.array_equal(bits(first), bits(copy.read(rows, cols, exact))):
                raise RefoldError(
                    f"{self.name}: ranks that should hold the same values do not (copy {number} "
                    "differs from copy 0). The files may come from different checkpoints."
                )
        return cast(first, dtype)

    def planes(self) -> Planes | None:
        each = [planes for copy in self.copies if (planes := copy.planes()) is not None]
        if len(each) < len(self.copies):
            return None
        return {name: Replicated([planes[name] for planes in each], self.name) for name in each[0]}


def join_replicas(copies: Sequence[Tensor], name: str) -> Tensor:
    return copies[0] if len(copies) == 1 else Replicated(copies, name)


def same_values(a: Tensor, b: Tensor) -> bool:
    """Reads both, up to the first difference."""
    if a is b or a.shape != b.shape:
        return a is b
    exact = a.codec.value_type if a.codec == b.codec else F32.dtype
    return all(
        np.array_equal(bits(a.read(rows, cols, exact)), bits(b.read(rows, cols, exact)))
        for rows, cols in tiles(a.rows, a.cols, CHUNK)
    )
