"""Selections along one axis: a range where possible, otherwise an array of positions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Index = range | NDArray[np.int64]


def positions(index: Index) -> NDArray[np.int64]:
    if isinstance(index, range):
        return np.arange(index.start, index.stop, index.step, dtype=np.int64)
    return index


def simplify_index(index: Index) -> Index:
    """Return a rising range, if the positions are evenly spaced."""
    if len(index) < 2:
        return range(int(index[0]), int(index[0]) + 1) if len(index) else range(0)
    first, last, step = int(index[0]), int(index[-1]), int(index[1] - index[0])
    if isinstance(index, range):
        return index if step > 0 else positions(index)
    if step > 0 and last - first == step * (len(index) - 1) and (np.diff(index) == step).all():
        return range(first, last + 1, step)
    return index


def compose(outer: Index, inner: Index) -> Index:
    """Return `outer[inner]`."""
    if not isinstance(inner, range):
        return simplify_index(
            outer.start + inner * outer.step if isinstance(outer, range) else outer[inner]
        )
    return simplify_index(outer[inner.start : inner.stop : inner.step])


def cover(index: Index) -> range:
    """Return the shortest unbroken range that holds every position."""
    if not len(index):
        return range(0)
    if isinstance(index, range):
        return range(index[0], index[-1] + 1)
    return range(int(index.min()), int(index.max()) + 1)


def offset_by(index: Index, by: int) -> Index:
    if isinstance(index, range):
        return range(index.start + by, index.stop + by, index.step)
    return index + by


def is_run(index: Index) -> bool:
    return isinstance(index, range) and index.step == 1


def subscript(index: Index) -> slice | NDArray[np.int64]:
    """Return the form that NumPy indexes with fastest."""
    return slice(index.start, index.stop, index.step) if isinstance(index, range) else index


def pick(values: Array, axis: int, index: Index, start: int) -> Array:
    """Return `index` of an axis, of which `values` holds the positions from `start` on."""
    local = offset_by(index, -start)
    if not isinstance(local, range):
        return values.take(local, axis)
    return values[:, subscript(local)] if axis else values[subscript(local)]
