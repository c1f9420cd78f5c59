"""The loops that round weights to codes, and that search for the scales of integers."""

import numpy as np

from refold.kernels.compiler import kernel
from refold.kernels.control import Run, loop, runs
from refold.kernels.memory import Buffer, round_to
from refold.kernels.small_floats import to_e2m1, to_e4m3
from refold.kernels.values import (
    LANES,
    Value,
    Variable,
    at_least,
    at_most,
    floats,
    listed,
    rint_small,
    smaller,
    to_floats,
    to_ints,
    where,
)
from refold.tensors.codec import DType
from refold.tensors.index import Array

_TRIALS, _REFITS = 21, 2


def _nearest_level(steps: Value, width: int) -> Value:
    half = 2 ** (width - 1)
    return rint_small(at_most(at_least(steps, -half), half - 1))


@kernel
def fill_codes(
    values: Buffer,
    divisors: Buffer,
    down: Value,
    across: Value,
    codes: Buffer,
    *,
    precision: DType,
    is_integer: bool,
    width: int,
    offset: int,
) -> None:
    """Give each value a byte: an integer plus `offset`, or an E4M3 or E2M1 code."""

    def code_of(steps: Value) -> Value:
        if is_integer:
            return to_ints(_nearest_level(steps, width)) + offset
        if width == 8:  # adding 0 turns -0 into it
            return to_e4m3(at_most(at_least(steps + 0, -448), 448))
        return to_e2m1(steps, negative=steps < 0)

    rows, cols = values.shape
    for row in loop(rows):
        line, out, own = values.row(row), codes.row(row), divisors.row(row // down)
        for group in loop(own.size):
            for run in runs(group * across, smaller((group + 1) * across, cols)):
                out[run] = code_of(round_to(precision, line[run] / own[group]))


def search_scales(
    values: Array, importance: Array, scales: Array, width: int, precision: DType
) -> Array:
    """Return for each plain scale the one tried with the least error, weighted by `importance`.

    The trials run from a scale a little wider than the plain one to one that clips the largest
    weights. The last ones fit the best so far to its own codes, by least squares.
    """
    weights = importance.reshape(scales.shape[1], -1)
    # An input that the sample never used may still be used.
    weights = weights / np.maximum(weights.max(axis=1, keepdims=True), 1e-30) + 1e-4
    by_group = np.pad(scales, ((0, -len(scales) % LANES), (0, 0)), "edge").T.copy()
    panel = np.empty((weights.shape[1], LANES), np.float32)
    _search(values, weights, by_group, panel, width=width, precision=precision)
    return by_group[:, : len(scales)].T.copy()


@kernel
def _search(
    values: Buffer, weights: Buffer, scales: Buffer, panel: Buffer, *, width: int, precision: DType
) -> None:
    """Replace the scales by the best. Each lane takes a row, so that every sum keeps its order."""
    (rows, cols), (groups, size) = values.shape, weights.shape
    for first in loop(0, rows, LANES):
        starts = smaller(listed(range(LANES)), rows - 1 - first) * cols
        for group in loop(groups):
            for j in loop(size):
                panel[Run(j * LANES)] = (values.row(first) + (group * size + j)).gather(starts)
            plain = scales.row(group)[Run(first)]
            scales.row(group)[Run(first)] = _best_scale(
                panel, weights.row(group), plain, width, precision
            )


def _best_scale(
    panel: Buffer, weights: Buffer, plain: Value, width: int, precision: DType
) -> Value:
    best, fitted, least = (Variable(plain) for _ in range(3))
    for number in loop(_TRIALS + _REFITS):
        steps = to_floats(where(number > 4, 4 - number, number))
        widened = plain * (1 + (0.02 if width == 4 else 0.004) * steps)
        trial = round_to(precision, where(number < _TRIALS, widened, fitted))
        gain, (errors, products, squares) = 1 / trial, (Variable(floats(0)) for _ in range(3))
        for j in loop(weights.size):
            x, weight = panel[Run(j * LANES)] * gain, weights[j]
            code = _nearest_level(x, width)
            errors += weight * (x - code) * (x - code)
            products += weight * x * code
            squares += weight * code * code
        ratio = trial / plain
        error = errors * ratio * ratio
        better = (error < least) & (trial > 0) | (number == 0)
        least.set(error, only=better)
        best.set(trial, only=better)
        fitted.set(trial * products / squares, only=better)
    return best
