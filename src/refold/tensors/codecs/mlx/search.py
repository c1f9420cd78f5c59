"""The search for each group's scale and offset, under an importance for each column.

`groups` holds whole rows of a matrix, and `weights` the groups of one row. Each lane takes the same
group of another row, so that no sum is out of order.
"""

from typing import NamedTuple

import numpy as np

from refold.kernels.compiler import kernel
from refold.kernels.control import Run, loop
from refold.kernels.lanes import get_lane, pick
from refold.kernels.memory import Buffer
from refold.kernels.rows import Rows, each, gather_rows, total
from refold.kernels.values import LANES, Value, Variable, floats, listed, rint, smaller
from refold.tensors.codecs.mlx.kernels import nearest_code
from refold.tensors.index import Array

# Each trial moves the two ends of the grid inwards from the extremes, by so many steps.
_INSETS = (-0.4, -0.15, 0.1, 0.35, 0.6, 0.9)
_TRIALS = np.array([(low, high) for low in _INSETS for high in _INSETS], np.float32)
_REFITS = 2


class _Best(NamedTuple):
    scale: Variable
    offset: Variable
    explained: Variable  # of the variance


def search_grids(
    groups: Array, weights: Array, lows: Array, highs: Array, top: float
) -> tuple[Array, Array]:
    """Return the best scale and offset that were found for each group."""
    shares = weights / weights.cumsum(axis=1)[:, -1:]  # unlike `sum`, it adds in order
    scales, offsets = np.empty((2, len(groups)), np.float32)
    _search(groups, shares, lows, highs, top, _TRIALS, scales, offsets, size=groups.shape[1])
    return scales, offsets


@kernel
def _search(
    groups: Buffer,
    weights: Buffer,
    lows: Buffer,
    highs: Buffer,
    top: Value,
    trials: Buffer,
    scales: Buffer,
    offsets: Buffer,
    *,
    size: int,
) -> None:
    stride, rows = weights.shape[0], groups.shape[0] // weights.shape[0]
    for first in loop(0, rows, LANES):
        for column in loop(stride):
            numbers = smaller(listed(range(LANES)) + first, rows - 1) * stride + column
            values = gather_rows(groups, numbers * size, size)
            low, high = lows.gather(numbers), highs.gather(numbers)
            scale, offset = _search_lanes(values, weights.row(column), low, high, top, trials)
            for lane in loop(LANES):
                number = get_lane(numbers, lane)
                scales[number], offsets[number] = get_lane(scale, lane), get_lane(offset, lane)


def _search_lanes(
    raw: Rows, shares: Buffer, low: Value, high: Value, top: Value, trials: Buffer
) -> tuple[Value, Value]:
    mean = total(raw.count, lambda k: shares[k] * raw[k])
    values, best = each(raw.count, lambda k: raw[k] - mean), _Best(*map(Variable, [floats(0)] * 3))
    for trial in loop(trials.shape[0]):
        low_inset, high_inset = trials[2 * trial], trials[2 * trial + 1]
        scale = (high - low) / (top + low_inset + high_inset)
        _try_grid(values, shares, scale, low - mean + low_inset * scale, top, best)
    for _ in loop(_REFITS):
        _try_grid(values, shares, best.scale.get(), best.offset.get(), top, best)
    return best.scale, best.offset + mean


def _try_grid(
    values: Rows, shares: Buffer, scale: Value, offset: Value, top: Value, best: _Best
) -> None:
    """Round to a grid, fit a line to those codes, and keep it in `best` if it explains more.

    `values` have a weighted mean of zero, and `shares` a sum of one.
    """
    gain, (mean, squares, products) = 1 / scale, (Variable(floats(0)) for _ in range(3))
    centre = rint(-offset * gain)  # codes are counted from here, to keep the sums small
    for k in loop(values.count):
        code = nearest_code((values[k] - offset) * gain, top) - centre
        weighted = shares[k] * code
        mean += weighted
        squares += weighted * code
        products += weighted * values[k]
    variance = squares - mean * mean
    slope = products / variance
    better = (variance > 1e-6) & (slope * products > best.explained)
    best.scale.set(slope, only=better)
    best.offset.set(-slope * (mean + centre), only=better)
    best.explained.set(slope * products, only=better)


def weighted_errors(
    groups: Array, weights: Array, scales: Array, offsets: Array, top: float
) -> Array:
    """Return the weighted square error of each group, rounded to its grid."""
    errors = np.empty(len(groups), np.float32)
    _weigh_errors(groups, weights, scales, offsets, top, errors)
    return errors


@kernel
def _weigh_errors(
    groups: Buffer, weights: Buffer, scales: Buffer, offsets: Buffer, top: Value, errors: Buffer
) -> None:
    for i in loop(errors.size):
        scale, offset, error = scales[i], offsets[i], Variable(floats(0, width=0))
        values, shares = groups.row(i), weights.row(i % weights.shape[0])
        for run in map(Run, loop(0, values.size, LANES)):
            miss = nearest_code((values[run] - offset) / scale, top) * scale + offset - values[run]
            terms = shares[run] * miss * miss
            for width in (LANES, LANES // 2):  # neighbours, and then neighbouring pairs
                terms = pick(terms, range(0, width, 2)) + pick(terms, range(1, width, 2))
            for lane in range(terms.width):
                error += get_lane(terms, lane)
        errors[i] = error
