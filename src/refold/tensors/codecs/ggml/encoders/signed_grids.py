"""IQ2 and IQ3, which store signs apart, and the sizes of 8 or 4 values as a point of a grid."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from refold.kernels.control import loop, when
from refold.kernels.lanes import any_lane
from refold.kernels.rows import Rows, each, float_rows, int_rows, one_row
from refold.kernels.values import (
    LANES,
    Value,
    Variable,
    floats,
    ints,
    rint_small,
    sqrt,
    to_floats,
    where,
)
from refold.tensors.codecs.ggml.encoders.grids import Grid
from refold.tensors.codecs.ggml.encoders.point_search import PointSearch
from refold.tensors.codecs.ggml.encoders.searches import BestFit, Sums, Weighted, fit_positive
from refold.tensors.codecs.ggml.encoders.steps import (
    Block,
    Fields,
    half,
    largest,
    largest_size,
    nearest_float,
    nearest_within,
)


@dataclass(frozen=True)
class _Recipe:
    size: int  # of a sub-block
    shells: int  # around a pattern, whose points are its candidates
    reach: int  # tries on either side of the first guess at a scale
    step: float  # between tries, in the level that the largest value lands on
    negligible: float  # a sub-block with nothing as large is zeros
    variance: int  # the multiple of the block's mean square that goes into each weight
    even_signs: bool  # the eighth sign of each run is implied
    # The groups that the best scale rounds again: those whose pattern was off the grid, or all
    # groups if any was, or all groups in any case.
    again: Literal["off", "any", "all"]
    correction: float = 1  # of the stored scale


_RECIPES = {
    "IQ2_XXS": _Recipe(32, 2, 6, 0.1, 1e-15, 1, even_signs=True, again="all"),
    "IQ2_XS": _Recipe(16, 2, 9, 0.1, 1e-15, 1, even_signs=True, again="off"),
    "IQ2_S": _Recipe(16, 1, 9, 0.1, 1e-8, 2, even_signs=False, again="off", correction=0.9875),
    "IQ3_XXS": _Recipe(32, 2, 15, 0.2, 1e-8, 2, even_signs=True, again="off", correction=1.0125),
    "IQ3_S": _Recipe(32, 3, 9, 0.2, 2.0**-149, 2, even_signs=False, again="any", correction=1.033),
}


def signed_grid(block: Block, name: str) -> Fields:
    recipe = _RECIPES[name]
    grid, size, count = Grid(name, recipe.shells), recipe.size, 256 // recipe.size
    codes, signs, scales = int_rows(256 // grid.size), int_rows(32), float_rows(count)
    skipped, variance = int_rows(count), block.variance(recipe.variance)
    for j in loop(count):
        own_codes, own_signs = codes.part(j, size // grid.size), signs.part(j, size // 8)
        weights = _weights(block, name, j, size, variance)
        sizes = _split_signs(block.x.part(j, size), weights, recipe.even_signs, own_signs)
        part, most = Weighted(sizes, weights), largest(sizes)
        empty, scale = most < recipe.negligible, most / (2 * grid.level_count - 1)
        if name == "IQ2_XXS":
            scale = fit_positive(part, 4)[0]
            most = scale * 3
            empty |= most <= 0
        scale = _Search(grid, recipe, part).run(most, scale, own_codes)
        for k in loop(own_codes.count):
            own_codes[k] = where(empty, 0, grid.code(own_codes[k]))
        for k in loop(own_signs.count):
            own_signs[k] = where(empty, 0, where(scale < 0, ~own_signs[k], own_signs[k]))
        scales[j], skipped[j] = where(empty, 0, abs(scale)), where(empty, 1, 0)
    most = largest(scales)
    step = most / 31
    subscales = odd_multiples(scales, step, 15)
    if name == "IQ3_S":
        _close_gaps(codes, signs, skipped)
    if recipe.even_signs:
        for rows in (codes, signs):
            for k in loop(rows.count):
                rows[k] = where(most == 0, 0, rows[k])
    stored = half(step * recipe.correction).bits
    return {"codes": codes, "signs": signs, "scales": stored, "subscales": subscales}


def odd_multiples(scales: Rows, step: Value, top: int) -> Rows:
    """Return for each scale the `n` up to `top` that brings `(2 * n + 1) * step` nearest."""
    inverse = 1 / step
    return each(scales.count, lambda j: nearest_within(0.5 * (inverse * scales[j] - 1), 0, top))


def _weights(block: Block, name: str, number: Value, size: int, variance: Value) -> Rows:
    weights = block.weights(number, size, variance)
    if name == "IQ2_S" and block.importance is None:
        return each(size, lambda i: 0.25 * variance + weights[i])
    return weights


def _split_signs(x: Rows, weights: Rows, even: bool, signs: Rows) -> Rows:
    """Return the sizes of the values, with a bit in `signs` for each that is negative.

    Where a run of 8 must have an even number and has not, the value that matters least takes the
    wrong sign, and so a negative size.
    """
    sizes = float_rows(x.count)
    for k in loop(signs.count):
        bits, odd = Variable(ints(0)), Variable(ints(0))
        cheapest, least = Variable(ints(1)), Variable(weights[8 * k] * x[8 * k] * x[8 * k])
        for i in loop(8):
            value = x[8 * k + i]
            bits.set(bits | 1 << i, only=value < 0)
            odd.set(~odd, only=value < 0)
            cost = weights[8 * k + i] * value * value
            cheapest.set(1 << i, only=cost < least)
            least.set(cost, only=cost < least)
        signs[k] = bits ^ cheapest & odd if even else bits
        for i in loop(8):
            sizes[8 * k + i] = where(signs[k] & 1 << i != 0, -x[8 * k + i], x[8 * k + i])
    return sizes


class _Search:
    """Finds a sub-block's scale and points. Level `l` stands for `2 * l + 1` times the scale."""

    def __init__(self, grid: Grid, recipe: _Recipe, part: Weighted) -> None:
        self.grid, self.recipe, self.part = grid, recipe, part
        self.groups = part.count // grid.size
        roots = each(part.count, lambda i: sqrt(part.weights[i]))
        self.search = PointSearch(grid, part.x, roots, floats(1), 2)

    def run(self, most: Value, guess: Value, points: Rows) -> Value:
        """Return the scale, from tries that put `most` near the top level, or else from `guess`."""
        recipe, top = self.recipe, 2 * self.grid.level_count - 1
        count = 2 * recipe.reach + 1
        inverses = each(count, lambda t: (to_floats(t - recipe.reach) * recipe.step + top) / most)
        lists = int_rows(count * self.groups)
        for k in loop(self.groups):
            self._fill_lists(k, inverses, lists)
        tried = self.search.snap(each(count, lambda t: 1 / inverses[t]), lists)
        best, inverse = BestFit(guess, floats(0)), Variable(floats(0))
        for k in loop(self.groups):
            points[k] = 0
        for t in loop(count):
            better = best.offer(self._sums(lambda k: tried[t * self.groups + k]))
            inverse.set(inverses[t], only=better)
            for k in loop(self.groups):
                points[k] = where(better, tried[t * self.groups + k], points[k])
        return self._round_again(best.scale, inverse, points)

    def _round_again(self, scale: Value, inverse: Value, points: Rows) -> Value:
        """Return the final scale. `inverse` gave the points, and is 0 where no try helped."""
        chosen, changed = int_rows(self.groups), Variable(ints(int(self.recipe.again == "all")))
        if self.recipe.again == "any":
            changed.set(1, only=inverse == 0)
        if self.recipe.again != "all":
            for k in loop(self.groups):
                chosen[k] = where(self.grid.holds(self._round(k, inverse)[0]), 0, 1)
                changed.set(changed | chosen[k])
        lists = int_rows(self.groups)
        for k in loop(self.groups):
            chosen[k] = where(scale > 0, chosen[k] if self.recipe.again == "off" else changed, 0)
            own = self.grid.candidates(*self._round(k, 1 / scale))
            lists[k] = where(chosen[k] != 0, own, 0)  # the first list takes no search
        again = self.search.snap(one_row(scale), lists)
        for k in loop(self.groups):
            points[k] = where(chosen[k] != 0, again[k], points[k])
        sums = self._sums(lambda k: points[k])
        return where((changed != 0) & (scale > 0) & (sums.ll > 0), sums.scale, scale)

    def _round(self, group: Value, inverse: Value) -> tuple[list[Value], list[Value]]:
        """Return the level of each value of a group, and where among the levels it lies."""
        x, top = self.part.x.part(group, self.grid.size), self.grid.level_count - 1
        positions = [0.5 * (inverse * x[i] - 1) for i in range(x.count)]
        levels = [nearest_float(position, 0, top) for position in positions]
        return levels, [self.grid.within_levels(position) for position in positions]

    def _fill_lists(self, group: Value, inverses: Rows, lists: Rows) -> None:
        """Choose a group's list of candidates for each try. The last inverse is the largest."""
        x = self.part.x.part(group, self.grid.size)
        # Without an overflow or an underflow, halving is exact and rounding is plain.
        first, last = abs(inverses[0]), abs(inverses[inverses.count - 1])
        unusual = any_lane(~((first > 2.0**-100) & (last * largest_size(x) < 2.0**21)))
        with when(~unusual):
            for t in loop(inverses.count):
                half = 0.5 * inverses[t]
                positions = [self.grid.within_levels(half * x[i] - 0.5) for i in range(x.count)]
                lists[t * self.groups + group] = self.grid.candidates(
                    list(map(rint_small, positions)), positions
                )
        with when(unusual):
            for t in loop(inverses.count):
                lists[t * self.groups + group] = self.grid.candidates(
                    *self._round(group, inverses[t])
                )

    def _sums(self, point_of: Callable[[Value], Value]) -> Sums:
        sums = Sums(lx := Variable(floats(0)), ll := Variable(floats(0)))
        for k in loop(self.groups):
            point, new = point_of(k), sums
            for i in range(self.grid.size):
                level = self.grid.odd_multiple(point, i)
                new = self.part.along_with(k * self.grid.size + i, level, new)
            lx.set(new.lx)
            ll.set(new.ll)
        return sums


def _close_gaps(codes: Rows, signs: Rows, skipped: Rows) -> None:
    """Do as ggml does in IQ3_S, where a sub-block of zeros takes no room among codes and signs.

    Later sub-blocks move up, all but the ninth bit of their codes, and so decode wrongly.
    """
    for lane in loop(LANES):
        gaps = Variable(skipped.lane(0, lane))
        for j in loop(1, 8):
            with when(gaps > 0):
                for rows, count in ((codes, 8), (signs, 4)):
                    for k in loop(j * count, (j + 1) * count):
                        moved, target = rows.lane(k, lane), k - gaps * count
                        rows.set_lane(k, lane, moved & 256)
                        rows.set_lane(target, lane, rows.lane(target, lane) | moved & 255)
            gaps += skipped.lane(j, lane)
