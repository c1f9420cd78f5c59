"""The loops that write block FP8."""

from typing import Any

import numpy as np

from refold.kernels.jit import inline, kernel
from refold.tensors.index import Array

_u32 = np.uint32


@kernel
def block_peaks(words: Array, down: int, across: int) -> Array:
    """The largest magnitude of each block. Finite floats compare as their bits do."""
    rows, cols = words.shape
    peaks = np.zeros((-(-rows // down), -(-cols // across)), np.uint32)
    for row in range(rows):
        for group in range(peaks.shape[1]):
            run, peak = words[row, group * across : (group + 1) * across], peaks[row // down, group]
            for i in range(len(run)):
                peak = max(peak, _u32(run[i] & _u32(0x7FFFFFFF)))
            peaks[row // down, group] = peak
    return peaks


@inline
def e4m3_code(word: Any) -> Any:
    """The nearest code, with ties to even, for a magnitude that rounds to 448 or less."""
    magnitude = _u32(word & _u32(0x7FFFFFFF))
    odd = _u32(_u32(magnitude >> _u32(20)) & _u32(1))
    normal = _u32(_u32(magnitude - _u32(120 << 23) + _u32(0x7FFFF) + odd) >> _u32(20))
    # Adding 2**14 leaves the value, rounded to a multiple of 2**-9, in the low bits.
    aligned = np.float32(_u32(magnitude).view(np.float32) + np.float32(2**14)).view(_u32)
    code = _u32(aligned & _u32(15)) if magnitude < _u32(121 << 23) else normal
    return np.uint8(code | _u32(word >> _u32(24)) & _u32(0x80))


@kernel
def round_to_e4m3(values: Array, gains: Array, side: int) -> Array:
    codes = np.empty(values.shape, np.uint8)
    for row in range(len(values)):
        for group in range(gains.shape[1]):
            start, gain = group * side, gains[row // side, group]
            run, out = values[row, start : start + side], codes[row, start : start + side]
            for i in range(len(run)):
                out[i] = e4m3_code(np.float32(run[i] * gain).view(_u32))
    return codes
