"""W += scale * B A. BLAS would order each sum by the size of the tile, so this does not use it."""

import numpy as np

from refold.jit import kernel
from refold.lazy.index import Array

STEP = 8  # the rank is padded to a multiple of this
_WIDTH = 512  # columns at a time, so that their part of A stays in the cache


@kernel
def add_product(values: Array, b: Array, a: Array, scale: np.float32) -> int:
    """In place, on contiguous float32. Returns how many values have an update that is not zero."""
    rows, cols = values.shape
    sums = np.empty(_WIDTH, np.float32)
    updated = 0
    for start in range(0, cols, _WIDTH):
        stop = min(start + _WIDTH, cols)
        width = stop - start
        for row in range(rows):
            for j in range(width):
                sums[j] = 0
            for k in range(0, len(a), STEP):
                b0, b1, b2, b3 = b[row, k], b[row, k + 1], b[row, k + 2], b[row, k + 3]
                b4, b5, b6, b7 = b[row, k + 4], b[row, k + 5], b[row, k + 6], b[row, k + 7]
                a0, a1 = a[k, start:stop], a[k + 1, start:stop]
                a2, a3 = a[k + 2, start:stop], a[k + 3, start:stop]
                a4, a5 = a[k + 4, start:stop], a[k + 5, start:stop]
                a6, a7 = a[k + 6, start:stop], a[k + 7, start:stop]
                for j in range(width):
                    low = (b0 * a0[j] + b1 * a1[j]) + (b2 * a2[j] + b3 * a3[j])
                    high = (b4 * a4[j] + b5 * a5[j]) + (b6 * a6[j] + b7 * a7[j])
                    sums[j] += low + high
            out = values[row, start:stop]
            for j in range(width):
                old, change = out[j], sums[j] * scale
                out[j] = old + change if change != 0 else old  # a negative zero stays one
                updated += change != 0
    return updated
