"""How much each of several types would change a tensor, from a sample of its rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refold.basics.errors import RefoldError
from refold.model.mapping.assembly import Entry
from refold.tensors.arrays import cast, count_non_finite
from refold.tensors.codec import F32, BlockCodec, Codec
from refold.tensors.index import Array, simplify_index
from refold.tensors.leaves import InMemory
from refold.tensors.packed import encode
from refold.tensors.tensor import Tensor

_VALUES, _LEAST_ROWS = 2**15, 12
_GOLDEN_RATIO = 0.6180339887  # its multiples fall in step with no head or expert


class Errors(NamedTuple):
    """Expected squares of one output of a matrix, if its inputs are independent."""

    signal: float
    noise: dict[Codec, float]  # what each type adds; one that cannot hold the values is absent


def sampled_errors(entry: Entry, types: Sequence[Codec], importance: Tensor | None) -> Errors:
    """Return the errors of the same rows on every run, weighted by their importance."""
    tensor, everything = entry.tensor, range(entry.tensor.cols)
    rows = _spread(tensor.rows, max(_LEAST_ROWS, _VALUES // tensor.cols))
    values = np.ascontiguousarray(tensor.read(simplify_index(rows), everything, F32.dtype))
    if count_non_finite(values):
        raise RefoldError(f"{entry.name}: holds a NaN or an infinity, so --fit cannot judge it.")
    weights = None
    if importance is not None:
        bands = rows // (tensor.rows // importance.rows) if importance.rows > 1 else rows[:1] * 0
        weights = importance.read(simplify_index(bands), everything, F32.dtype)

    def mean_square(matrix: Array) -> float:
        squares = np.square(matrix, dtype=np.float64) * (1.0 if weights is None else weights)
        # Rounded, so that the order of a sum on another processor changes no choice.
        return float(f"{squares.sum() / len(rows):.5g}")

    noise = {}
    for codec in types:
        stored = values if codec == tensor.codec else _as_stored(values, codec, weights)
        if stored is not None and not count_non_finite(stored):
            noise[codec] = mean_square(stored - values)
    return Errors(mean_square(values), noise)


def _spread(rows: int, count: int) -> Array:
    """Return one row from each of `count` equal stretches."""
    if rows <= count:
        return np.arange(rows)
    edges = np.arange(count + 1) * rows // count
    steps: Array = np.arange(count) * _GOLDEN_RATIO % 1 * np.diff(edges)
    return np.asarray(edges[:-1] + steps.astype(np.int64))


def _as_stored(values: Array, codec: Codec, importance: Array | None) -> Array | None:
    if not isinstance(codec, BlockCodec):
        return cast(cast(values, codec.value_type), F32.dtype)
    try:
        return encode(InMemory(values), codec, "", importance).array(F32.dtype)
    except RefoldError:  # a scale overflows, or the type needs an importance
        return None
