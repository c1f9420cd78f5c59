"""The search for each group's scale and offset, under an importance for each column.

`groups` holds whole rows of a matrix, and `weights` the groups of one row. The same group of many
rows is laid side by side, so that the inner loops vectorize with no sum out of order.
"""

from typing import Any

import numpy as np

from refold.kernels.jit import inline, kernel
from refold.tensors.codecs.mlx.kernels import nearest_code
from refold.tensors.index import Array

_f32 = np.float32
_LANES = 64
# Each trial moves the two ends of the grid inwards from the extremes, by so many steps.
_INSETS = (-0.4, -0.15, 0.1, 0.35, 0.6, 0.9)
_TRIALS = np.array([(low, high) for low in _INSETS for high in _INSETS], _f32)
_REFITS = 2


@inline
def _gather(groups: Array, first: int, stride: int, count: int, out: Array) -> None:
    for lane in range(_LANES):
        group = groups[first + min(lane, count - 1) * stride]
        for k in range(len(group)):
            out[k, lane] = group[k]


@kernel
def _try_grid(values: Array, weights: Array, trial: Array, top: Any, best: Array) -> None:
    """Round to a grid, fit a line to those codes, and keep it in `best` if it explains more.

    `values` have a weighted mean of zero, and `weights` a sum of one. A grid is a row of scales
    and a row of offsets. `best` has a third row, of the variance that it explains.
    """
    gains, offsets = _f32(1) / trial[0], trial[1].copy()
    means, squares, products = (
        np.zeros(_LANES, _f32),
        np.zeros(_LANES, _f32),
        np.zeros(_LANES, _f32),
    )
    centres = np.rint(-offsets * gains)  # codes are counted from here, to keep the sums small
    for k in range(len(values)):
        weight = weights[k]
        for lane in range(values.shape[1]):
            value = values[k, lane]
            code = nearest_code((value - offsets[lane]) * gains[lane], top) - centres[lane]
            weighted = weight * code
            means[lane] += weighted
            squares[lane] += weighted * code
            products[lane] += weighted * value
    for lane in range(_LANES):
        variance = squares[lane] - means[lane] * means[lane]
        scale = products[lane] / variance
        if variance > _f32(1e-6) and scale * products[lane] > best[2, lane]:
            best[0, lane], best[1, lane] = scale, -scale * (means[lane] + centres[lane])
            best[2, lane] = scale * products[lane]


@kernel
def search_grids(
    groups: Array, weights: Array, lows: Array, highs: Array, top: Any
) -> tuple[Array, Array]:
    stride, size = weights.shape
    scales, offsets = np.empty(len(groups), _f32), np.empty(len(groups), _f32)
    values, trial = np.empty((size, _LANES), _f32), np.empty((2, _LANES), _f32)
    for row in range(0, len(groups) // stride, _LANES):
        count = min(_LANES, len(groups) // stride - row)
        for column in range(stride):
            first, shares = row * stride + column, weights[column] / weights[column].sum()
            _gather(groups, first, stride, count, values)
            means, best = np.zeros(_LANES, _f32), np.zeros((3, _LANES), _f32)
            for k in range(size):
                for lane in range(_LANES):
                    means[lane] += shares[k] * values[k, lane]
            for k in range(size):
                for lane in range(_LANES):
                    values[k, lane] -= means[lane]
            for low_inset, high_inset in _TRIALS:
                for lane in range(_LANES):
                    at = first + min(lane, count - 1) * stride
                    trial[0, lane] = (highs[at] - lows[at]) / (top + low_inset + high_inset)
                    trial[1, lane] = lows[at] - means[lane] + low_inset * trial[0, lane]
                _try_grid(values, shares, trial, top, best)
            for _ in range(_REFITS):
                _try_grid(values, shares, best, top, best)
            for lane in range(count):
                at = first + lane * stride
                scales[at], offsets[at] = best[0, lane], best[1, lane] + means[lane]
    return scales, offsets


@kernel
def weighted_errors(
    groups: Array, weights: Array, scales: Array, offsets: Array, top: Any
) -> Array:
    """The weighted square error of each group, rounded to its grid."""
    errors, terms = np.empty(len(groups), _f32), np.empty(groups.shape[1], _f32)
    for i in range(len(groups)):
        scale, offset, shares = scales[i], offsets[i], weights[i % len(weights)]
        for k in range(len(terms)):
            value = groups[i, k]
            miss = nearest_code((value - offset) / scale, top) * scale + offset - value
            terms[k] = shares[k] * miss * miss
        total = _f32(0)
        for k in range(0, len(terms), 4):
            total += (terms[k] + terms[k + 1]) + (terms[k + 2] + terms[k + 3])
        errors[i] = total
    return errors
