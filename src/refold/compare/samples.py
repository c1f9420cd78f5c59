"""A few values that identify a row or a tensor, even through quantization noise."""

import numpy as np

from refold.compare.measure import values_of
from refold.tensors.codec import F32
from refold.tensors.index import Array, Index, simplify_index
from refold.tensors.tensor import Tensor

_AT_ONCE = 2**20  # distances, or values read
_LARGEST = 1e15  # its square is finite in float32
_WIDEST_BLOCK = 256  # a narrower read may decode this many values of each row


def spread(size: int, count: int) -> Index:
    """Up to `count` positions, from all over."""
    return simplify_index(np.unique(np.linspace(0, size, count + 2)[1:-1].astype(np.int64)))


def sample(tensor: Tensor, rows: Index, width: int) -> Array:
    """Return the first values of these rows, made finite."""
    cols, step = range(min(width, tensor.cols)), _AT_ONCE // max(width, _WIDEST_BLOCK) or 1
    values = np.empty((len(rows), len(cols)), np.float32)
    for start in range(0, len(rows), step):
        band = slice(start, start + step)
        values[band] = values_of(tensor, rows[band], cols, F32.dtype)
    return np.nan_to_num(values, copy=False).clip(-_LARGEST, _LARGEST, out=values)


def nearest(queries: Array, known: Array) -> Array:
    """Return, for each row of `queries`, the number of the closest row of `known`."""
    centre = known.mean(axis=0)  # norms all lie near 1, which would swamp their differences
    known = known - centre
    halves, step = np.vecdot(known, known) / 2, max(16, _AT_ONCE // len(known))
    bands = (queries[start : start + step] - centre for start in range(0, len(queries), step))
    return np.concatenate([(halves - band @ known.T).argmin(axis=1) for band in bands])
