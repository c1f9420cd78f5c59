"""The loop that finds the codes which are not the nearest to their values."""

import numpy as np

from refold.kernels.jit import inline, kernel
from refold.tensors.index import Array

_u64 = np.uint64


@inline
def _order_is_broken(x: Array, y: Array, count: int, noise: float) -> bool:
    """Whether a smaller value got a larger code."""
    inversions = np.int32(0)
    for i in range(count):
        least, value = np.float32(x[i] + 2 * noise), y[i]
        for j in range(count):
            inversions |= np.int32((x[j] > least) & (y[j] < value))
    return bool(inversions)


@kernel
def count_misrounded(
    source: Array,
    rows: Array,
    codes: Array,
    scales: Array,
    offsets: Array,
    bounds: Array,
    group: int,
    slack: Array,
    refits: bool,
) -> tuple[int, int, int]:
    """Return how many codes of `rows` are misrounded, the first's place, and how many refitted.

    With `refits`, a group whose codes are in the order of its values is refitted, not misrounded.
    """
    cols = source.shape[1]
    of_value, of_offset, amount, noise = slack[0], slack[1], slack[2], slack[3]
    levels, least, most = bounds[0], bounds[1], bounds[2]
    x, y = np.empty(group, np.float32), np.empty(group, np.float32)
    misrounded, refitted, first = 0, 0, -1
    for row in rows:
        values, chosen = source[row], codes[row]
        for number in range(scales.shape[1]):
            scale, offset, start = scales[row, number], offsets[row, number], number * group
            if scale == 0:
                continue
            count, inverse, wrong, place = min(group, cols - start), np.float32(1) / scale, 0, 0
            room = (abs(offset) * of_offset + amount) * abs(inverse)
            for i in range(start + count - 1, start - 1, -1):
                value, code = values[_u64(i)], chosen[_u64(i)]
                level, reach = (value - offset) * inverse, room + abs(value * inverse) * of_value
                if (level + reach < least[code]) | (level - reach > most[code]):
                    wrong, place = wrong + 1, i
            if wrong and refits:
                for i in range(count):
                    x[i], y[i] = values[start + i], levels[chosen[start + i]] * scale
                if not _order_is_broken(x, y, count, noise):
                    refitted += count
                    continue
            if wrong and first < 0:
                first = row * cols + place
            misrounded += wrong
    return misrounded, first, refitted
