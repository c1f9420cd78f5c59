"""W += scale * B A. BLAS would order each sum by the size of the tile, so this does not use it."""

from typing import Any

import numpy as np

from refold.kernels.jit import inline, kernel
from refold.tensors.cast_kernels import bf16_to_f32_bits, f32_to_bf16_bits
from refold.tensors.index import Array

STEP = 8  # the rank is padded to a multiple of this
_WIDTH = 256  # columns at a time, so that their part of A stays in the cache
_i32 = np.int32


@inline
def _eight(x: Array, i: int, step: int) -> Any:
    low = x[i], x[i + step], x[i + 2 * step], x[i + 3 * step]
    return low, (x[i + 4 * step], x[i + 5 * step], x[i + 6 * step], x[i + 7 * step])


@inline
def _dot(b: Any, a: Any) -> Any:
    return (b[0] * a[0] + b[1] * a[1]) + (b[2] * a[2] + b[3] * a[3])


@inline
def _plus(word: Any, change: Any) -> Any:
    """Unlike adding zero, subtracting it leaves a negative zero alone."""
    return np.float32(np.uint32(word).view(np.float32) - (np.float32(0) - change)).view(np.uint32)


@inline
def _add(words: Array, sums: Array, scale: np.float32, counts: Array) -> None:
    updated = changed = _i32(0)
    if words.itemsize == 4:
        for j in range(len(words)):
            words[j] = _plus(words[j], sums[j] * scale)
            updated = _i32(updated + _i32(sums[j] != 0))
    else:
        for j in range(len(words)):
            old = words[j]
            new = f32_to_bf16_bits(_plus(bf16_to_f32_bits(old), sums[j] * scale))
            words[j] = new
            updated = _i32(updated + _i32(sums[j] != 0))
            changed = _i32(changed + _i32(new != old))
    counts[0] += updated
    counts[1] += changed


@kernel
def add_product(words: Array, b: Array, a: Array, scale: np.float32) -> tuple[int, int]:
    """In place, on the bits of contiguous float32 or bf16.

    Returns how many values have an update that is not zero, and for bf16 how many changed.
    """
    (rows, cols), rank = words.shape, len(a)
    panel = np.zeros(rank * _WIDTH, np.float32)  # A's own rows would evict each other
    sums, counts = np.empty(2 * _WIDTH, np.float32), np.zeros(2, np.int64)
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
            for one in range(row, other + 1):
                _add(words[one, start:stop], sums[(one - row) * _WIDTH :], scale, counts)
    return counts[0], counts[1]
