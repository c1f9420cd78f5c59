"""The grids of IQ1, IQ2 and IQ3, and the search for the point that stands in for a group of values.

A group, 4 or 8 values, is first rounded to a *pattern* of levels. Few patterns are points of the
grid. For the others, ggml weighs the points in the nearest few shells around the pattern, nearest
and then lowest first, and takes the first of least error.

That search does not suit lanes of blocks, since each has other candidates. So it takes one lane's
group at a time, and puts the candidates side by side.
"""

from collections.abc import Callable
from functools import reduce
from operator import add

import numpy as np

from refold.codecs.ggml.encoders.simd.compiler import current
from refold.codecs.ggml.encoders.simd.memory import Rows, table
from refold.codecs.ggml.encoders.simd.values import (
    INT,
    LANES,
    Value,
    Variable,
    first_least,
    floats,
    lane_of,
    listed_ints,
    loop,
    permute,
    to_bits,
    to_floats,
    to_ints,
    when,
    where,
)
from refold.codecs.ggml.formats import codebook_entries
from refold.lazy.index import Array

_BATCH_BITS = 8  # of a pattern's entry that count its batches of candidates; the rest say where


class Grid:
    """A type's grid, in the kernel that is being traced.

    A *point* is a word with four bits for each value: its level, and above that whatever makes
    the four bits a place among the errors that `_errors` lays side by side.
    """

    def __init__(self, name: str, shells: int) -> None:
        entries = codebook_entries(name)
        distinct, ranks = np.unique(entries, return_inverse=True)
        levels = ranks.reshape(entries.shape)
        self.size, self.level_count = entries.shape[1], len(distinct)
        self._slots = 32 // self.size  # the power of two that holds the levels
        self._permutes = current.get().processor.permute_width
        self._width = self._permutes or 8  # candidates in a batch
        self._per_table = self._width // self._slots  # values whose errors fit one register
        places = np.arange(self.size)
        points = ((levels + places % self._per_table * self._slots) << 4 * places).sum(axis=1)
        codes = np.full(self.level_count**self.size, -1)
        codes[levels @ self.level_count**places] = np.arange(len(levels))
        entry_of, candidates = _batched(*_neighbours(levels, shells, codes >= 0), self._width)
        self._codes, self._entries = table(codes), table(entry_of)
        self._candidates = table(points[candidates]).of(INT, self._width)

    def pattern(self, level_of: Callable[[int], Value]) -> Value:
        """The number of a group's pattern, from each value's level as a float."""
        number = level_of(self.size - 1)
        for i in reversed(range(self.size - 1)):
            number = number * self.level_count + level_of(i)
        return to_ints(number)

    def level(self, points: Value, i: int | Value) -> Value:
        level: Value = points >> 4 * i & self._slots - 1
        return level

    def holds(self, patterns: Value) -> Value:
        return self._codes.gather(patterns) >= 0

    def code(self, points: Value) -> Value:
        """The number by which a block refers to a point."""
        return self._codes.gather(self.pattern(lambda i: to_floats(self.level(points, i))))

    def snap(
        self, x: Rows, weights: Rows, lowest: Rows, spacing: int, scales: Rows, patterns: Rows
    ) -> None:
        """Replace a group's pattern for each of several scales by its point.

        Level `l` stands for `scale * (lowest + spacing * l)`.
        """
        for lane in loop(LANES):
            errors_for = self._errors(x, weights, lowest, spacing, lane)
            for attempt in loop(patterns.count):
                entry = self._entries[patterns.lane(attempt, lane)]
                batches = self._candidates + (entry >> _BATCH_BITS)
                count = entry & (1 << _BATCH_BITS) - 1
                point = Variable(batches.of(INT)[0])
                with when(count > 0):
                    errors = errors_for(scales.lane(attempt, lane))
                    best = Variable(batches[0])
                    least = Variable(errors(best))
                    for batch in loop(1, count):
                        error = errors(batches[batch])
                        best.set(batches[batch], only=error < least)
                        least.set(error, only=error < least)
                    point.set(lane_of(best, first_least(least)))
                patterns.set_lane(attempt, lane, point)

    def _errors(
        self, x: Rows, weights: Rows, lowest: Rows, spacing: int, lane: Value
    ) -> Callable[[Value], Callable[[Value], Value]]:
        """From a scale, a function from points to their errors, as bits that sort the same way."""

        def error(scale: Value, level: Value, value: Value, weight: Value) -> Value:
            miss = scale * level - value
            return weight * miss * miss

        def stands_for(levels: Value) -> Value:
            return to_floats(levels * spacing) + lowest.lane(0, lane)

        def computed(scale: Value) -> Callable[[Value], Value]:
            def term(points: Value, i: int) -> Value:
                level = stands_for(self.level(points, i))
                return error(scale, level, x.lane(i, lane), weights.lane(i, lane))

            return lambda points: to_bits(reduce(add, (term(points, i) for i in range(self.size))))

        if not self._permutes:
            return computed

        # A group has only 32 pairs of value and level, so candidates can look their errors up.
        slot = listed_ints(range(self._width))

        def spread(rows: Rows, first: int) -> Value:
            lanes = floats(rows.lane(first, lane), self._width)
            for i in range(1, self._per_table):
                lanes = where(slot // self._slots == i, rows.lane(first + i, lane), lanes)
            return lanes

        levels = stands_for(slot % self._slots)
        pairs = [(spread(x, i), spread(weights, i)) for i in range(0, self.size, self._per_table)]

        def looked_up(scale: Value) -> Callable[[Value], Value]:
            tables = [error(scale, levels, *pair) for pair in pairs]

            def term(points: Value, i: int) -> Value:
                return permute(tables[i // self._per_table], points >> 4 * i)

            return lambda points: to_bits(reduce(add, (term(points, i) for i in range(self.size))))

        return looked_up


def _neighbours(levels: Array, shells: int, on_grid: Array) -> tuple[Array, Array, Array]:
    """Each pattern's candidates in ggml's order, end to end, their counts, and `on_grid`."""
    size, level_count = levels.shape[1], int(levels.max()) + 1
    distances = np.zeros((1, len(levels)), np.uint8)  # squared, from each pattern to each point
    for i in range(size):
        steps = ((np.arange(level_count)[:, None] - levels[:, i]) ** 2).astype(np.uint8)
        distances = (steps[:, None] + distances).reshape(-1, len(levels))
    reach = distances.min(axis=1, keepdims=True)
    for _ in range(shells - 1):  # distances within reach wrap around, and so are not the least
        reach += (distances - (reach + 1)).min(axis=1, keepdims=True) + 1
    reach[on_grid] = 0
    pattern, point = np.divmod(np.flatnonzero(distances <= reach), len(levels))
    order = np.argsort(pattern * 256 + distances[pattern, point], kind="stable")
    return point[order], np.bincount(pattern), on_grid


def _batched(candidates: Array, counts: Array, on_grid: Array, width: int) -> tuple[Array, Array]:
    """Each pattern's entry, and all batches. A pattern on the grid counts none, but has one.

    A list runs down its batches before it moves to the next lane, so the first lane of least error
    holds the first such candidate. The last candidate fills what is left.
    """
    batches = -(-counts // width)
    first_batch, first_candidate = np.cumsum(batches) - batches, np.cumsum(counts) - counts
    owner = np.repeat(np.arange(len(counts)), batches)[:, None]
    place = np.arange(len(owner))[:, None] - first_batch[owner] + np.arange(width) * batches[owner]
    laid_out = candidates[first_candidate[owner] + np.minimum(place, counts[owner] - 1)]
    assert batches.max() < 1 << _BATCH_BITS
    return first_batch << _BATCH_BITS | np.where(on_grid, 0, batches), laid_out
