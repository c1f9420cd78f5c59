"""The loops that round weights to codes, and that search for the scales of integers."""

from typing import Any

import numpy as np

from refold.kernels.jit import inline, kernel
from refold.tensors.cast_kernels import (
    bf16_to_f32_bits,
    f16_to_f32_bits,
    f32_to_bf16_bits,
    f32_to_f16_bits,
)
from refold.tensors.codec import BF16, F16, Scalar
from refold.tensors.codecs.fp8_kernels import e4m3_code
from refold.tensors.index import Array

_f32, _u32 = np.float32, np.uint32
_IN_F32, _IN_BF16, _IN_F16 = range(3)
_LANES = 32  # rows side by side, so that the search vectorizes with its sums in a fixed order
_TRIALS = 20


def precision_of(codec: Scalar) -> int:
    return _IN_BF16 if codec == BF16 else _IN_F16 if codec == F16 else _IN_F32


@kernel
def _narrow(values: Array, precision: int) -> None:
    words = values.view(np.uint32)
    if precision == _IN_BF16:
        for i in range(len(words)):
            words[i] = bf16_to_f32_bits(f32_to_bf16_bits(words[i]))
    elif precision == _IN_F16:
        for i in range(len(words)):
            words[i] = f16_to_f32_bits(f32_to_f16_bits(words[i]))


@inline
def _e2m1_code(x: Any) -> Any:
    """The nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with ties to the even code."""
    size = abs(x)
    low = _u32(size > 0.25) + _u32(size >= 0.75) + _u32(size > 1.25) + _u32(size >= 1.75)
    return np.uint8(low + _u32(size > 2.5) + _u32(size >= 3.5) + _u32(size > 5) + 8 * _u32(x < 0))


@inline
def _level(x: Any, top: Any) -> Any:
    return np.rint(min(max(x, _f32(-1) - top), top))


@kernel
def nearest_codes(
    values: Array,
    divisors: Array,
    down: int,
    across: int,
    precision: int,
    integer: bool,
    width: int,
    offset: int,
) -> Array:
    """Return a byte for each value: an integer plus `offset`, or an E4M3 or E2M1 code."""
    rows, cols = values.shape
    codes, quotients = np.empty((rows, cols), np.uint8), np.empty(cols, np.float32)
    top = _f32(2 ** (width - 1) - 1)
    for row in range(rows):
        for group in range(divisors.shape[1]):
            start, divisor = group * across, divisors[row // down, group]
            run, part = values[row, start : start + across], quotients[start : start + across]
            for i in range(len(run)):
                part[i] = run[i] / divisor
        _narrow(quotients, precision)
        out = codes[row]
        if integer:
            for i in range(cols):
                out[i] = np.uint8(np.int32(_level(quotients[i], top)) + np.int32(offset) & 255)
        elif width == 8:
            for i in range(cols):
                clamped = min(max(quotients[i] + _f32(0), _f32(-448)), _f32(448))
                out[i] = e4m3_code(_f32(clamped).view(_u32))
        else:
            for i in range(cols):
                out[i] = _e2m1_code(quotients[i])
    return codes


@kernel
def _try_scales(panel: Array, weights: Array, scales: Array, top: Any, sums: Array) -> None:
    """Sum each lane's weighted error, and the two terms of the best scale for its codes."""
    gains = _f32(1) / scales
    errors, products, squares = sums[0], sums[1], sums[2]
    sums[:] = 0
    for j in range(len(panel)):
        line, weight = panel[j], weights[j]
        for lane in range(_LANES):
            x = line[lane] * gains[lane]
            code = _level(x, top)
            errors[lane] += weight * (x - code) * (x - code)
            products[lane] += weight * x * code
            squares[lane] += weight * code * code


@kernel
def search_scales(
    values: Array, importance: Array, scales: Array, width: int, precision: int
) -> None:
    """Replace each scale by the one tried with the least error, weighted by `importance`.

    The trials run from a scale a little wider than the plain one to one that clips the largest
    weights. The last ones fit the best so far to its own codes, by least squares.
    """
    rows, size = len(values), values.shape[1] // scales.shape[1]
    top, step = _f32(2 ** (width - 1) - 1), _f32(0.02 if width == 4 else 0.004)
    panel, sums = np.zeros((size, _LANES), np.float32), np.empty((3, _LANES), np.float32)
    plain, trial, best, fitted, least = np.ones((5, _LANES), np.float32)
    for first in range(0, rows, _LANES):
        lanes = min(_LANES, rows - first)
        for group in range(scales.shape[1]):
            weights = importance[group * size : (group + 1) * size]
            # An input that the sample never used may still be used.
            weights = weights / max(weights.max(), _f32(1e-30)) + _f32(1e-4)
            for lane in range(lanes):
                plain[lane] = scales[first + lane, group]
                for j in range(size):
                    panel[j, lane] = values[first + lane, group * size + j]
            for number in range(_TRIALS + 3):
                factor = _f32(1) + step * _f32(4 - number if number > 4 else number)
                for lane in range(_LANES):
                    trial[lane] = fitted[lane] if number > _TRIALS else plain[lane] * factor
                _narrow(trial, precision)
                _try_scales(panel, weights, trial, top, sums)
                for lane in range(_LANES):
                    ratio = trial[lane] / plain[lane]
                    error = sums[0, lane] * ratio * ratio
                    if number == 0 or (error < least[lane] and trial[lane] > 0):
                        least[lane], best[lane] = error, trial[lane]
                        fitted[lane] = trial[lane] * sums[1, lane] / sums[2, lane]
            for lane in range(lanes):
                scales[first + lane, group] = best[lane]
