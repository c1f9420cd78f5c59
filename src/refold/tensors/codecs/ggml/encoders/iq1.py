"""IQ1_S and IQ1_M, whose levels are -1, 0 and 1, all shifted up or down by an eighth.

With three levels, every way to split a sub-block's sorted values among them can be tried. ggml
sorts with `qsort`, which may put equal values in any order. Here they keep theirs, as in glibc's.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from refold.kernels.control import loop
from refold.kernels.rows import Rows, each, float_rows, int_rows, one_row
from refold.kernels.values import LANES, Value, Variable, floats, ints, to_floats, where
from refold.tensors.codecs.ggml.encoders.grids import Grid
from refold.tensors.codecs.ggml.encoders.point_search import PointSearch
from refold.tensors.codecs.ggml.encoders.searches import BestFit, Sums
from refold.tensors.codecs.ggml.encoders.signed_grids import odd_multiples
from refold.tensors.codecs.ggml.encoders.steps import Block, Fields, half, largest, largest_size

_SHIFTS = (0.125, -0.125)  # by the bit that stores them
_SHELLS = 3


class _BestSplit:
    """The ranks at which levels 0 and 1 start, and a bit for each group that is shifted down."""

    def __init__(self) -> None:
        self.fit = BestFit(floats(0), floats(float(np.finfo(np.float32).min)))
        self._choice = Variable(ints(-1))

    def offer(self, sums: Sums, first: Value, second: Value, downs: int) -> None:
        self._choice.set(first << 16 | second << 8 | downs, only=self.fit.offer(sums))

    @property
    def found(self) -> Value:
        return self._choice >= 0

    def level(self, rank: Value) -> Value:
        """Return the level, from 0 to 2, for a positive scale."""
        first, second = self._choice >> 16, self._choice >> 8 & 0xFF
        level = where(rank < first, 0.0, where(rank < second, 1.0, 2.0))
        return where(self.fit.scale < 0, 2 - level, level)

    def is_down(self, group: Value) -> Value:
        return where(self.fit.scale < 0, ~self._choice, self._choice) >> group & 1


def _ranks(x: Rows) -> Rows:
    ranks = each(x.count, ints)
    for i in loop(x.count):
        rank = Variable(ranks[i])
        for j in loop(i + 1, x.count):
            swapped = x[j] < x[i]
            rank.set(rank + 1, only=swapped)
            ranks[j] = where(swapped, ranks[j] - 1, ranks[j])
        ranks[i] = rank
    return ranks


def _in_order(ranks: Rows, *columns: Rows) -> list[Rows]:
    ordered = [float_rows(ranks.count) for _ in columns]
    for i in loop(ranks.count):
        for lane in range(LANES):
            rank = ranks.lane(i, lane)
            for source, target in zip(columns, ordered, strict=True):
                target.set_lane(rank, lane, source.lane(i, lane))
    return ordered


def _split_with_one_shift(x: Rows, weights: Rows, ranks: Rows) -> _BestSplit:
    """Find IQ1_S's best split, from running sums."""
    count, best = x.count, _BestSplit()
    x, weights = _in_order(ranks, x, weights)
    sum_x, sum_w = float_rows(count + 1), float_rows(count + 1)
    sum_x[0] = sum_w[0] = 0
    for i in loop(count):
        sum_x[i + 1], sum_w[i + 1] = sum_x[i] + weights[i] * x[i], sum_w[i] + weights[i]

    def terms(x_sum: Value, w_sum: Value, level: int) -> list[Value]:
        """Return what the values of one level add to both sums, for each shift."""
        shifted = [level + shift for shift in _SHIFTS]
        return [term for value in shifted for term in (x_sum * value, w_sum * value * value)]

    highs = float_rows(4 * (count + 1))
    for i in loop(count + 1):
        for k, term in enumerate(terms(sum_x[count] - sum_x[i], sum_w[count] - sum_w[i], 1)):
            highs[4 * i + k] = term
    for first in loop(count + 1):
        first_x, first_w = sum_x[first], sum_w[first]
        low = terms(first_x, first_w, -1)
        for second in loop(first, count + 1):
            middle = terms(sum_x[second] - first_x, sum_w[second] - first_w, 0)
            sums = [low[k] + middle[k] + highs[4 * second + k] for k in range(4)]
            best.offer(Sums(*sums[:2]), first, second, 0)
            best.offer(Sums(*sums[2:]), first, second, 0b1111)
    return best


def _split_with_two_shifts(x: Rows, weights: Rows, ranks: Rows) -> _BestSplit:
    """Find IQ1_M's best split. ggml adds up each afresh; here those that start alike share that."""
    count, best = x.count, _BestSplit()
    in_second_group = each(count, lambda i: floats(to_floats(i // 8)))
    x, weights, in_second_group = _in_order(ranks, x, weights, in_second_group)
    choices = (0b00, 0b10, 0b01, 0b11)
    terms = [float_rows(8 * count) for _ in range(3)]  # by level: both sums for each choice
    for i in loop(count):
        for level, rows in enumerate(terms):
            up, down = (level - 1 + shift for shift in _SHIFTS)
            for k, downs in enumerate(choices):
                of_first, of_second = (down if downs >> group & 1 else up for group in (0, 1))
                value = where(in_second_group[i] != 0, of_second, of_first)
                rows[8 * i + 2 * k] = weights[i] * value * x[i]
                rows[8 * i + 2 * k + 1] = weights[i] * value * value

    def extend(sums: list[Variable], level: int, start: Value, stop: Value | int) -> None:
        for i in loop(start, stop):
            for k in range(8):
                sums[k] += terms[level][8 * i + k]

    low = [Variable(floats(0)) for _ in range(8)]
    for first in loop(count + 1):
        middle = [Variable(value) for value in low]
        for second in loop(first, count + 1):
            whole = [Variable(value) for value in middle]
            extend(whole, 2, second, count)
            for k, downs in enumerate(choices):
                best.offer(Sums(whole[2 * k], whole[2 * k + 1]), first, second, downs)
            extend(middle, 1, second, where(second < count, second + 1, second))
        extend(low, 0, first, where(first < count, first + 1, first))
    return best


class _Fitted(NamedTuple):
    points: Rows  # for each group of 8
    downs: Rows  # 1 for each group that is shifted down
    scales: Rows  # for each sub-block


def _lowest(is_down: Value) -> Value:
    return where(is_down != 0, _SHIFTS[1] - 1, _SHIFTS[0] - 1)


def _add_group(
    sums: tuple[Variable, Variable], x: Rows, weights: Rows, level_of: Callable[[Value], Value]
) -> None:
    lx, ll = sums
    for i in loop(8):
        level = level_of(i)
        lx += weights[i] * level * x[i]
        ll += weights[i] * level * level


def _fit(
    block: Block,
    grid: Grid,
    size: int,
    negligible: float,
    split: Callable[[Rows, Rows, Rows], _BestSplit],
) -> _Fitted:
    """Return each sub-block's best split, moved onto the grid."""
    fitted, variance = (
        _Fitted(int_rows(32), int_rows(32), float_rows(256 // size)),
        block.variance(2),
    )
    for j in loop(256 // size):
        x, weights = block.x.part(j, size), block.weights(j, size, variance)
        ranks = _ranks(x)
        best = split(x, weights, ranks)
        scale, empty = abs(best.fit.scale), (largest_size(x) < negligible) | ~best.found
        lx, ll, moved = Variable(floats(0)), Variable(floats(0)), Variable(ints(0))
        for k in loop(size // 8):
            group, lowest = (x.part(k, 8), weights.part(k, 8)), _lowest(best.is_down(k))
            levels = [best.level(ranks[8 * k + i]) for i in range(8)]
            moved.set(1, only=~grid.holds(levels))
            positions = [grid.within_levels(x[8 * k + i] / scale - lowest) for i in range(8)]
            lists = one_row(grid.candidates(levels, positions))
            point = PointSearch(grid, *group, lowest, 1).snap(one_row(scale), lists)
            _add_group((lx, ll), *group, lambda i: to_floats(grid.level(point[0], i)) + lowest)
            fitted.points[j * (size // 8) + k] = where(empty, 0, point[0])
            fitted.downs[j * (size // 8) + k] = where(empty, 0, best.is_down(k))
        refitted = where((moved != 0) & (lx > 0) & (ll > 0), lx / ll, scale)
        fitted.scales[j] = where(empty, 0, refitted)
    return fitted


def iq1_s(block: Block) -> Fields:
    grid = Grid("IQ1_S", _SHELLS)
    points, downs, scales = _fit(block, grid, 32, 1e-12, _split_with_one_shift)
    most = largest(scales)
    step = most / 15
    return {
        "codes": each(32, lambda k: grid.code(points[k])),
        "deltas": each(8, lambda j: where(most != 0, downs[4 * j], 0)),
        "scales": half(step * 1.125).bits,
        "subscales": odd_multiples(scales, step, 7),
    }


def iq1_m(block: Block) -> Fields:
    grid = Grid("IQ1_M", _SHELLS)
    points, downs, scales = _fit(block, grid, 16, 1e-7, _split_with_two_shifts)
    most = largest(scales)
    step = most / 15
    subscales, variance = odd_multiples(scales, step, 7), block.variance(2)
    lx, ll = Variable(floats(0)), Variable(floats(0))
    for k in loop(32):  # the step is fitted once more, to the codes as they are stored
        lowest, multiple = _lowest(downs[k]), to_floats(2 * subscales[k // 2] + 1)
        _add_group(
            (lx, ll),
            block.x.part(k, 8),
            block.weights(k, 8, variance),
            lambda i: (to_floats(grid.level(points[k], i)) + lowest) * multiple,
        )
    return {
        "codes": each(32, lambda k: grid.code(points[k])),
        "deltas": each(32, lambda k: where(most != 0, downs[k], 0)),
        "scales": half(where(most != 0, where(ll > 0, lx / ll, step) * 1.1125, 0)).bits,
        "subscales": subscales,
    }
