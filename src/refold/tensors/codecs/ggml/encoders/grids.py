"""The search for the point of a grid that stands in for a group of 4 or 8 values.

That search does not suit lanes of blocks, since each has other candidates. So it takes one lane's
group at a time, and puts the candidates side by side.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from refold.kernels.control import lanes_in, loop
from refold.kernels.lanes import permute
from refold.kernels.memory import table
from refold.kernels.rows import Rows, float_rows, int_rows, least_of_each
from refold.kernels.trace import INT, processor
from refold.kernels.values import (
    LANES,
    Operand,
    Value,
    Variable,
    at_least,
    at_most,
    floats,
    from_bits,
    larger,
    listed,
    multiply_add,
    to_bits,
    to_floats,
    to_ints,
    where,
)
from refold.tensors.codecs.ggml.encoders.candidates import (
    COUNT_BITS,
    all_candidates,
    in_batches,
    unshadowed,
)
from refold.tensors.codecs.ggml.formats import codebook_entries

# A value this near to its level is nearest to it, however the errors are rounded.
_CLEARLY_NEAREST = 0.499
# From a lane and a scale, a function that gives the error in one value for a batch of points.
_Terms = Callable[[Operand, Value], Callable[[Value, int], Value]]


class Group(NamedTuple):
    """Values, their weights, and what a level stands for: `scale * (lowest + spacing * level)`."""

    x: Rows
    weights: Rows
    lowest: Rows
    spacing: int


class Grid:
    """A type's grid, in the kernel that is being traced.

    A *point* is a word with four bits for each value: its level, and above that whatever makes
    the four bits a place in a register of errors.
    """

    def __init__(self, name: str, shells: int) -> None:
        entries = codebook_entries(name)
        distinct, ranks = np.unique(entries, return_inverse=True)
        levels = ranks.reshape(entries.shape)
        self.size, self.level_count = entries.shape[1], len(distinct)
        self._slots = 32 // self.size  # the power of two that holds the levels
        self._permutes = processor().permute_width
        self._width = self._permutes or 8  # candidates in a batch
        self._per_register = self._width // self._slots  # values whose errors fit in one
        places = np.arange(self.size)
        points = ((levels + places % self._per_register * self._slots) << 4 * places).sum(axis=1)
        codes = np.full(self.level_count**self.size, -1)
        codes[levels @ self.level_count**places] = np.arange(len(levels))
        candidates = all_candidates(levels, shells)
        self._has_short_lists = shells > 1  # no point shadows another of its own shell
        short = [unshadowed(candidates, levels)] if self._has_short_lists else []
        lists, batches = in_batches([*short, candidates], self._width)
        self._codes, self._lists = table(codes), table(lists)
        self._batches = table(points[batches]).of(INT, self._width)

    def pattern(self, levels: Sequence[Value]) -> Value:
        """Return the number of a group's pattern, from each value's level as a float."""
        count = floats(self.level_count)  # the sums are exact, so they may be fused
        return to_ints(reduce(lambda high, low: multiply_add(high, count, low), reversed(levels)))

    def holds(self, levels: Sequence[Value]) -> Value:
        return self._codes.gather(self.pattern(levels)) >= 0

    def within_levels(self, position: Value) -> Value:
        """Return it no lower than a bit below the first level, and no higher than the last."""
        return at_most(at_least(position, -0.25), self.level_count - 1)

    def candidates(self, levels: Sequence[Value], positions: Sequence[Value]) -> Value:
        """Return the number of the list to search, for values at these positions `within_levels`.

        That is the pattern's short list where each value is clearly nearest to its level.
        """
        pattern = self.pattern(levels)
        if not self._has_short_lists:
            return pattern
        # As bits, a NaN is the largest miss.
        misses = (to_bits(abs(a - b)) for a, b in zip(positions, levels, strict=True))
        clear = from_bits(reduce(larger, misses)) < _CLEARLY_NEAREST
        return where(clear, pattern, pattern + self.level_count**self.size)

    def level(self, points: Value, i: int | Value) -> Value:
        level: Value = points >> 4 * i & self._slots - 1
        return level

    def odd_multiple(self, points: Value, i: int) -> Value:
        """Return `2 * level + 1` as a float."""
        if i == self.size - 1:  # whose bits may reach the sign
            return to_floats(self.level(points, i) << 1 | 1)
        shifted = to_floats(points & self._slots - 1 << 4 * i)
        return multiply_add(shifted, floats(2 / 16**i), floats(1))

    def code(self, points: Value) -> Value:
        """The number by which a block refers to a point."""
        levels = [to_floats(self.level(points, i)) for i in range(self.size)]
        return self._codes.gather(self.pattern(levels))

    def snap(self, group: Group, scales: Rows, lists: Rows) -> None:
        """Replace the list of candidates for each of several scales by its best point."""
        terms_of = self._looked_up(group) if self._permutes else self._computed(group)
        errors, points = int_rows(LANES, self._width), int_rows(LANES, self._width)
        entries, count_mask = int_rows(1), (1 << COUNT_BITS) - 1

        def error_of(batch: Value, term: Callable[[Value, int], Value]) -> Value:
            """As bits, which sort the same way."""
            return to_bits(reduce(add, (term(batch, i) for i in range(self.size))))

        for attempt in loop(lists.count):
            own_scales, own_lists = scales.part(attempt, 1), lists.part(attempt, 1)
            # Unrolled where it runs most. With no branch, the processor overlaps the lanes.
            for lane in range(LANES) if lists.count > 1 else loop(LANES):
                entry = self._lists[own_lists.lane(0, lane)]
                entries.set_lane(0, lane, entry)
                points[lane] = batch = self._batches[entry >> COUNT_BITS]
                errors[lane] = error_of(batch, terms_of(lane, own_scales.lane(0, lane)))
            for lane in lanes_in(entries[0] & count_mask > 1):
                entry, term = entries.lane(0, lane), terms_of(lane, own_scales.lane(0, lane))
                best, least = Variable(points[lane]), Variable(errors[lane])
                for number in loop(1, entry & count_mask):
                    batch = self._batches[(entry >> COUNT_BITS) + number]
                    error = error_of(batch, term)
                    best.set(batch, only=error < least)
                    least.set(at_most(least, error))
                errors[lane], points[lane] = least, best
            lists[attempt] = least_of_each(errors, points)

    def _computed(self, group: Group) -> _Terms:
        def terms_of(lane: Operand, scale: Value) -> Callable[[Value, int], Value]:
            return lambda batch, i: _error(
                scale * _stands_for(group, lane, self.level(batch, i)),
                group.x.lane(i, lane),
                group.weights.lane(i, lane),
            )

        return terms_of

    def _looked_up(self, group: Group) -> _Terms:
        """A group has only 32 pairs of value and level, so candidates can look their errors up."""
        slot, count = listed(range(self._width)), self.size // self._per_register
        x, weights = (float_rows(LANES * count, self._width) for _ in range(2))
        levels = float_rows(LANES, self._width)
        for lane in loop(LANES):
            levels[lane] = _stands_for(group, lane, slot % self._slots)
            for source, target in ((group.x, x), (group.weights, weights)):
                for k in range(count):
                    own = source.part(k, self._per_register)
                    spread = floats(own.lane(0, lane), self._width)
                    for i in range(1, own.count):
                        spread = where(slot // self._slots == i, own.lane(i, lane), spread)
                    target[lane * count + k] = spread

        def terms_of(lane: Operand, scale: Value) -> Callable[[Value, int], Value]:
            scaled, first = scale * levels[lane], lane * count
            errors = [_error(scaled, x[first + k], weights[first + k]) for k in range(count)]
            return lambda batch, i: permute(errors[i // self._per_register], batch >> 4 * i)

        return terms_of


def _stands_for(group: Group, lane: Operand, levels: Value) -> Value:
    return to_floats(levels * group.spacing) + group.lowest.lane(0, lane)


def _error(decoded: Value, value: Value, weight: Value) -> Value:
    miss = decoded - value
    return weight * miss * miss
