"""W += scale * B A. BLAS would order each sum by the size of the tile, so this does not use it."""

from typing import Any

import numpy as np

from refold.jit import inline, kernel
from refold.lazy.index import Array

STEP = 8  # the rank is padded to a multiple of this
_WIDTH = 256  # columns at a time, so that their part of A stays in the cache


@inline
def _eight(x: Array, i: int, step: int) -> Any:
    low = x[i], x[i + step], x[i + 2 * step], x[i + 3 * step]
    return low, (x[i + 4 * step], x[i + 5 * step], x[i + 6 * step], x[i + 7 * step])


@inline
def _dot(b: Any, a: Any) -> Any:
    return (b[0] * a[0] + b[1] * a[1]) + (b[2] * a[2] + b[3] * a[3])


@inline
def _add(out: Array, sums: Array, scale: np.float32) -> Any:
    updated = np.int32(0)
    for j in range(len(out)):
        change = sums[j] * scale
        out[j] -= np.float32(0) - change  # unlike adding zero, this leaves a negative zero alone
        updated = np.int32(updated + np.int32(change != 0))
    return updated


@kernel
def add_product(values: Array, b: Array, a: Array, scale: np.float32) -> int:
    """In place, on contiguous float32. Returns how many values have an update that is not zero."""
    (rows, cols), rank = values.shape, len(a)
    panel = np.zeros(rank * _WIDTH, np.float32)  # A's own rows would evict each other
    sums = np.empty(2 * _WIDTH, np.float32)
    updated = 0
    for start in range(0, cols, _WIDTH):
        stop = min(start + _WIDTH, cols)
        for k in range(rank):
            source, copy = a[k, start:stop], panel[k * _WIDTH :]
            for j in range(stop - start):
                copy[j] = source[j]
        for row in range(0, rows, 2):  # two rows for each load of A
            other = min(row + 1, rows - 1)
            for j in range(2 * _WIDTH):
                sums[j] = 0
            for k in range(0, rank, STEP):
                first, second, p = _eight(b[row], k, 1), _eight(b[other], k, 1), panel[k * _WIDTH :]
                for j in range(_WIDTH):
                    low, high = _eight(p, j, _WIDTH)
                    sums[j] += _dot(first[0], low) + _dot(first[1], high)
                    sums[j + _WIDTH] += _dot(second[0], low) + _dot(second[1], high)
            updated += _add(values[row, start:stop], sums, scale)
            if other != row:
                updated += _add(values[other, start:stop], sums[_WIDTH:], scale)
    return updated
