"""The loops that encode MXFP4. Every array has one row for each block."""

from typing import Any

import numpy as np

from refold.kernels.jit import inline, kernel
from refold.tensors.index import Array


@kernel
def choose_scales(words: Array) -> Array:
    """The scale that puts a block's largest magnitude in [4, 8), from the bits of its floats."""
    scales = np.empty(len(words), np.uint8)
    for block in range(len(words)):
        largest: Any = np.uint32(0)
        for i in range(32):
            largest = max(largest, np.uint32(words[block, i] & np.uint32(0x7FFFFFFF)))
        scales[block] = max(int(largest >> 23) - 2, 0)
    return scales


@inline
def _code(value: Any, inverse: Any) -> Any:
    """The nearest code. Ties go to the even one, as the specification asks."""
    x = abs(value) * inverse
    steps = np.uint8(x > np.float32(0.25)) + np.uint8(x >= np.float32(0.75))
    steps += np.uint8(x > np.float32(1.25)) + np.uint8(x >= np.float32(1.75))
    steps += np.uint8(x > np.float32(2.5)) + np.uint8(x >= np.float32(3.5))
    steps += np.uint8(x > np.float32(5))
    return np.uint8(steps | (np.float32(value).view(np.uint32) >> 28 & 8))


@kernel
def choose_codes(values: Array, scales: Array) -> Array:
    codes = np.empty((len(values), 16), np.uint8)
    for block in range(len(values)):
        inverse = np.uint32((254 - np.int32(scales[block])) << 23).view(np.float32)
        for i in range(16):
            low, high = values[block, 2 * i], values[block, 2 * i + 1]
            codes[block, i] = _code(low, inverse) | _code(high, inverse) << 4
    return codes
