"""The loop that counts the floats at either end of a type's range."""

from typing import Any

import numpy as np

from refold.jit import kernel
from refold.lazy.index import Array

_RUN = 2**15  # short enough for 16-bit counters, which fill a vector as the words do
_u16 = np.uint16


@kernel
def count_zeros_and_not_finite(words: Array, unsigned: Any, infinity: Any) -> tuple[int, int]:
    """Count among the bits of floats. `unsigned` masks all but the sign."""
    zeros = not_finite = np.int64(0)
    for start in range(0, len(words), _RUN):
        run, low, high = words[start : start + _RUN], _u16(0), _u16(0)
        for i in range(len(run)):
            low = _u16(low + _u16((run[i] & unsigned) == 0))
            high = _u16(high + _u16((run[i] & infinity) == infinity))
        zeros, not_finite = zeros + np.int64(low), not_finite + np.int64(high)
    return int(zeros), int(not_finite)
