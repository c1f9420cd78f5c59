"""An adapter as the change that it makes, so that fused and unfused forms are the same."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from refold.compare.naming import Named, name_of
from refold.compare.pair import tiles_of
from refold.compare.tolerance import underflow
from refold.model.adapter import Adapter, Target, Update
from refold.model.model import Model
from refold.model.roles import Key
from refold.tensors import ops
from refold.tensors.codec import F32, F64, Codec, DType
from refold.tensors.computed import Computed, same_values
from refold.tensors.index import Array, Index
from refold.tensors.leaves import InMemory
from refold.tensors.tensor import Tensor


@dataclass(frozen=True)
class _Product:
    """scale * B A, without the zeros that fusing and padding add to the rank."""

    b: Tensor
    a: Tensor
    scale: float  # zero if the product is
    error: float  # relative, from the rounding of the factors

    def has_the_factors_of(self, other: "_Product") -> bool:
        return (
            self.scale == other.scale
            and same_values(self.a, other.a)
            and same_values(self.b, other.b)
        )

    def tensor(self) -> Tensor:
        """Return the update as a tensor, whose error follows the size of a whole row."""
        name = " x ".join(dict.fromkeys((self.b.codec.name, self.a.codec.name)))
        codec = Codec(f"{name} factors", 2 * (self.error + F32.error))
        return Computed((self.b.rows, self.a.cols), codec, self._tile, cost=2)

    def _tile(self, rows: Index, cols: Index, dtype: DType) -> Array:
        """Compute a tile in float64, so that the order of the components does not show."""
        rank = range(self.a.rows)
        b = self.b.read(rows, rank, F64.dtype) * self.scale
        return b @ self.a.read(rank, cols, F64.dtype)


def effects(a: Adapter, b: Adapter) -> tuple[Named, Named]:
    """Return each side's tensors by name.

    Equal factors give one tensor, which then needs no reading.
    """
    from refold.lora.naming import comparable

    a, b = comparable(a, b)
    ours, theirs = dict(_products(a, a.base)), dict(_products(b, a.base))
    # A format that wants every module fills those that were not trained with zeros.
    named_a, named_b = (
        {name: (p.tensor(), key) for name, (p, key) in own.items() if p.scale or name in other}
        for own, other in ((ours, theirs), (theirs, ours))
    )
    for name in ours.keys() & theirs.keys():
        if ours[name][0].has_the_factors_of(theirs[name][0]):
            named_b[name] = named_a[name]
    named_a.update(_whole_tensors(a, a.base))
    named_b.update(_whole_tensors(b, a.base))
    return named_a, named_b


def _name(target: Target, adapter: Adapter, naming: Model) -> str:
    """Return a target's name. Both sides take it from one family, where that has the role."""
    shared = isinstance(target, Key) and naming.family and target.role in naming.family.roles
    return name_of(target, naming if shared else adapter.base)


def _products(adapter: Adapter, naming: Model) -> Iterator[tuple[str, tuple[_Product, Key | None]]]:
    from refold.lora.fusing import unstack_update

    for target, update in adapter.updates.items():
        name, key = _name(target, adapter, naming), target if isinstance(target, Key) else None
        if len(update.shape) == 3:
            for number, expert in enumerate(unstack_update(update)):
                yield f"{name} (expert {number})", (_product(expert.b, expert.a, update), None)
        else:
            yield name, (_product(update.b, update.a, update), key)
        if update.bias is not None:  # an update of one column, whose input is always 1
            one = Computed((1, 1), F32, lambda *_: np.ones((1, 1)))
            yield f"{name} (bias)", (_product(ops.transpose(update.bias), one, update), None)


def _whole_tensors(adapter: Adapter, naming: Model) -> Iterator[tuple[str, tuple[Tensor, None]]]:
    for target, update in adapter.updates.items():
        if update.magnitude is not None:
            yield f"{_name(target, adapter, naming)} (magnitude)", (update.magnitude, None)
    for target, tensor in adapter.saved.items():
        yield f"{_name(target, adapter, naming)} (saved)", (tensor, None)
    for target, tokens in adapter.tokens.items():
        name = _name(target, adapter, naming)
        yield f"{name} (trained tokens)", (tokens.rows, None)
        yield f"{name} (their ids)", (InMemory(np.array(tokens.ids, np.int64)), None)


def _product(b: Tensor, a: Tensor, update: Update) -> _Product:
    squares_b, squares_a = _squares(b, 1), _squares(a, 0)
    with np.errstate(invalid="ignore"):
        kept = np.flatnonzero(squares_b * squares_a)
    if not kept.size:
        return _Product(b, a, 0.0, 0.0)
    b, a = ops.take(b, 1, kept), ops.take(a, 0, kept)
    error = 0.0
    for factor, squares in ((b, squares_b), (a, squares_a)):
        size = math.sqrt(squares[kept].sum() / factor.size)
        lost = 0.0 if factor.codec.quantized else underflow(factor.codec) / size
        error += factor.codec.error + min(0.2, lost)
    return _Product(b, a, float(np.float32(update.scale)), error)  # GGUF's alpha is a float32


def _squares(factor: Tensor, axis: int) -> Array:
    """Return the sum of squares of each row (axis 0) or column."""
    sums = np.zeros(factor.cols if axis else factor.rows)
    for tile in tiles_of(factor):
        values = factor.read(*tile, F64.dtype)
        with np.errstate(over="ignore"):
            sums[tile[axis].start : tile[axis].stop] += np.square(values).sum(axis=1 - axis)
    return sums
