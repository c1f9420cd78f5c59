"""The search for a scale and an offset, by weighted least squares."""

import math
from typing import NamedTuple

from refold.kernels.control import loop
from refold.kernels.rows import Rows, float_rows, total
from refold.kernels.values import Value, Variable, at_most, floats, smaller, to_floats, where
from refold.tensors.codecs.ggml.encoders.steps import (
    bounds,
    nearest_float,
    nearest_within,
    round_rows,
)


class Tries(NamedTuple):
    """How far beyond the top level the tries of `fit_with_offset` spread a sub-block's range."""

    start: float
    step: float
    number: int
    squared: bool = True  # or else errors count by their size


WEIGHTED_TRIES = Tries(-0.9, 0.05, 37)


class _Lines(NamedTuple):
    """For each sub-block, a line and the spread of the levels that it was fitted to."""

    scale: Rows
    low: Rows
    inverse: Rows
    origin: Rows


def fit_with_offset(
    x: Rows, weights: Rows, size: int, top: int, tries: Tries, levels: Rows
) -> tuple[Rows, Rows]:
    """Return the scale and lowest value of each sub-block, and fill in its levels from 0 to `top`.

    Each try spreads the values over slightly more levels than the last, and fits a line to the
    result. That is a long chain of dependent steps, so the sub-blocks, of `size` values each, take
    turns at every step.
    """
    count, tried = x.count // size, float_rows(x.count)
    lowest, high, sum_w, sum_x, least = (float_rows(count) for _ in range(5))
    best, new = (_Lines(*(float_rows(count) for _ in _Lines._fields)) for _ in range(2))

    def parts(j: Value) -> tuple[Rows, Rows, Rows]:
        return x.part(j, size), weights.part(j, size), tried.part(j, size)

    def error(j: Value, lines: _Lines) -> Value:
        (values, w, level), scale, low = parts(j), lines.scale[j], lines.low[j]

        def term(i: Value) -> Value:
            miss = scale * level[i] + low - values[i]
            return w[i] * (miss * miss if tries.squared else abs(miss))

        return total(size, term)

    def start(j: Value) -> None:
        values, w, level = parts(j)
        lowest[j], high[j] = bounds(values)
        sum_w[j], sum_x[j] = total(size, lambda i: w[i]), total(size, lambda i: w[i] * values[i])
        best.low[j] = best.origin[j] = low = at_most(lowest[j], 0)
        best.inverse[j] = inverse = top / (high[j] - low)
        best.scale[j] = 1 / inverse
        for i in loop(size):
            level[i] = nearest_float(inverse * (values[i] - low), 0, top)
        least[j] = error(j, best)

    def spread(j: Value) -> None:
        (values, _, level), inverse, low = parts(j), new.inverse[j], new.origin[j]
        ends = inverse * (lowest[j] - low), inverse * (high[j] - low)
        round_rows(level, lambda i: inverse * (values[i] - low), *ends, top)

    def fit_line(j: Value) -> None:
        (values, w, level), (sum_l, sum_ll, sum_lx) = parts(j), map(Variable, [floats(0)] * 3)
        for i in loop(size):
            weighted = w[i] * level[i]
            sum_l += weighted
            sum_ll += weighted * level[i]
            sum_lx += weighted * values[i]
        determinant = sum_w[j] * sum_ll - sum_l * sum_l
        low = (sum_ll * sum_x[j] - sum_l * sum_lx) / determinant
        above = low > 0  # which it cannot be, so the line then goes through 0
        scale = where(above, sum_lx, sum_w[j] * sum_lx - sum_x[j] * sum_l)
        scale = scale / where(above, sum_ll, determinant)
        new.scale[j] = where(determinant > 0, scale, math.nan)  # whose error is never the least
        new.low[j] = at_most(low, 0)

    def keep_if_better(j: Value) -> None:
        new_error = error(j, new)
        better, least[j] = new_error < least[j], smaller(new_error, least[j])
        for kept, offered in zip(best, new, strict=True):
            kept[j] = where(better, offered[j], kept[j])

    for j in loop(count):
        start(j)
    for number in loop(tries.number):
        span = floats(tries.start + tries.step * to_floats(number) + top)
        for j in loop(count):
            new.inverse[j], new.origin[j] = span / (high[j] - best.low[j]), best.low[j]
        for step in (spread, fit_line, keep_if_better):
            for j in loop(count):
                step(j)
    for j in loop(count):
        inverse, origin = best.inverse[j], best.origin[j]
        for i in loop(j * size, (j + 1) * size):
            levels[i] = nearest_within(inverse * (x[i] - origin), 0, top)
    return best.scale, best.low
