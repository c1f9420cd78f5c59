"""The search for the point of a grid that stands in for a group, at each of several scales.

That search does not suit lanes of blocks, since each has other candidates. So it takes one lane's
group, a *slot*, at a time, and puts the candidates side by side.

Most tries need no search, because the best point seldom changes from one scale to the next. Call
the weighted sum of a point's squared values its *size*. When the scale falls by a share `f`, the
gap in error between a rival and the best point becomes `(1 - f) * (gap - f * excess)`, where
`excess` is the rival's size less the best one's. So a search also shows how far its point holds.
"""

import math
from collections.abc import Callable
from functools import reduce
from operator import add

from refold.kernels.control import index, loop
from refold.kernels.lanes import fold, permute
from refold.kernels.rows import Rows, Selection, float_rows, int_rows, least_of_each, one_row
from refold.kernels.trace import INT, processor
from refold.kernels.values import (
    LANES,
    Operand,
    Value,
    Variable,
    floats,
    larger,
    listed,
    smaller,
    to_bits,
    to_floats,
    where,
)
from refold.tensors.codecs.ggml.encoders.grids import Grid

# Rounding moves a computed error by less than 80 * 2**-24 of that error plus its point's size, at
# any scale within `_FARTHEST`. A gap counts only beyond these, which also cover an underflow.
_MARGIN, _LEAST_GAP = 2.0**-15, 2.0**-80
_FARTHEST = 0.4  # the largest fall of the scale, as a share, that one search may cover

_OfBatch = Callable[[Value], Value]
_Term = Callable[[Value, Value, Value], Value]  # of a decoded value, the value and its weight


class PointSearch:
    """For one or more groups. Level `l` stands for `lowest + spacing * l` times the scale."""

    def __init__(self, grid: Grid, x: Rows, weights: Rows, lowest: Value, spacing: int) -> None:
        self.grid, self.groups = grid, x.count // grid.size
        terms = _LookedUp if processor().permute_width else _Computed
        self._terms = terms(grid, x, weights, one_row(lowest), spacing)
        self._slots, most = Selection(self.groups), self.groups * LANES
        self._entries, self._points = int_rows(self.groups), int_rows(self.groups)
        self._winners = int_rows(self.groups)  # their places in the lists, for each selected slot
        self._least, self._places = int_rows(most, grid.width), int_rows(most, grid.width)
        self._errors, self._sizes = (
            float_rows(most * grid.most_batches, grid.width) for _ in range(2)
        )

    def snap(self, scales: Rows, lists: Rows) -> Rows:
        """Return the first point of least error in each list of candidates.

        `lists` has a row for each group at the first scale, then at the next. Scales must fall.
        """
        groups, slots, several = self.groups, self._slots, scales.count > 1
        found, holds_to = int_rows(lists.count), float_rows(groups)
        for attempt in loop(scales.count):
            scale, own = scales.part(attempt, 1), lists.part(attempt, groups)
            before = lists.part(larger(attempt - 1, 0), groups)
            slots.select(lambda k: (own[k] != before[k]) | (attempt == 0))
            for slot in slots:
                entry = self.grid.entry(own.lane(0, slot))
                self._entries.set_lane(0, slot, entry)
                self._points.set_lane(0, slot, self.grid.batches(entry).of(INT)[0])
                holds_to.set_lane(0, slot, math.inf)
            slots.select(
                lambda k: (self.grid.batch_count(self._entries[k]) > 0) & ~(scale[0] > holds_to[k])
            )
            self._weigh(scale, several)
            self._take_winners(scale, holds_to if several else None)
            for k in loop(groups):
                found[attempt * groups + k] = self._points[k]
        return found

    def _weigh(self, scales: Rows, with_sizes: bool) -> None:
        """Work out every candidate's error in the selected slots, and find the winners."""
        grid, done = self.grid, Variable(index(0))
        for number in loop(self._slots.count):
            slot = self._slots[number]
            entry, scale = self._entries.lane(0, slot), scales.lane(0, slot % LANES)
            error_of, size_of = (self._terms.sum_of(t, slot, scale) for t in (_error, _size))
            batches = grid.batches(entry)

            def weigh_batch(i: Operand) -> Value:
                """Return the errors as bits, which sort the same way."""
                batch = batches[i]
                self._errors[done + i] = error = error_of(batch)
                if with_sizes:
                    self._sizes[done + i] = size_of(batch)
                return to_bits(error)

            least, places = Variable(weigh_batch(0)), Variable(first := listed(range(grid.width)))
            for i in loop(1, grid.batch_count(entry)):
                error = weigh_batch(i)
                places.set(first + i * grid.width, only=error < least)
                least.set(smaller(error, least))
            self._least[number], self._places[number] = least, places
            done += grid.batch_count(entry)
        for row in loop((self._slots.count + LANES - 1) // LANES):
            self._winners[row] = least_of_each(
                self._least.part(row, LANES), self._places.part(row, LANES)
            )

    def _take_winners(self, scales: Rows, holds_to: Rows | None) -> None:
        """Store the point of each selected slot, and the scale above which it stays the best."""
        grid, done = self.grid, Variable(index(0))
        for number in loop(self._slots.count):
            slot, place = self._slots[number], self._winners.lane(0, number)
            entry = self._entries.lane(0, slot)
            self._points.set_lane(0, slot, point := grid.batches(entry).of(INT)[place])
            if holds_to is None:
                continue  # while tracing, so that the rest is left out
            error, size = self._errors.lane(done, place), self._sizes.lane(done, place)
            bar = error + (error + size) * _MARGIN + _LEAST_GAP

            def fall_allowed(i: Operand) -> Value:
                theirs, their_size = self._errors[done + i], self._sizes[done + i]
                gap = theirs - (theirs + their_size) * _MARGIN - bar
                fall = gap / larger(their_size - size, _LEAST_GAP)
                return where(grid.batches(entry)[i] != point, larger(fall, -1), _FARTHEST)

            fall = Variable(smaller(fall_allowed(0), _FARTHEST))
            for i in loop(1, grid.batch_count(entry)):
                fall.set(smaller(fall_allowed(i), fall))
            scale = scales.lane(0, slot % LANES)
            holds_to.set_lane(0, slot, scale * (1 - fold(fall, smaller)))
            done += grid.batch_count(entry)


class _Computed:
    """The errors and sizes of a batch of points, from each one's levels."""

    def __init__(self, grid: Grid, x: Rows, weights: Rows, lowest: Rows, spacing: int) -> None:
        self.grid, self.x, self.weights = grid, x, weights
        self.lowest, self.spacing = lowest, spacing

    def sum_of(self, term: _Term, slot: Value, scale: Value) -> _OfBatch:
        def one(batch: Value, i: int) -> Value:
            decoded = scale * self._stand_for(slot, self.grid.level(batch, i))
            return term(decoded, self._own(self.x, slot, i), self._own(self.weights, slot, i))

        return lambda batch: reduce(add, (one(batch, i) for i in range(self.grid.size)))

    def _stand_for(self, slot: Value, levels: Value) -> Value:
        return to_floats(levels * self.spacing) + self.lowest.lane(0, slot % LANES)

    def _own(self, rows: Rows, slot: Value, i: int) -> Value:
        return rows.lane(slot // LANES * self.grid.size + i, slot % LANES)


class _LookedUp(_Computed):
    """A group has only 32 pairs of value and level, so candidates can look their terms up."""

    def __init__(self, grid: Grid, x: Rows, weights: Rows, lowest: Rows, spacing: int) -> None:
        super().__init__(grid, x, weights, lowest, spacing)
        self._count, places = grid.size // grid.per_register, listed(range(grid.width))
        slots = x.count // grid.size * LANES
        self._tables = float_rows(slots * (2 * self._count + 1), grid.width)
        for slot in loop(slots):
            own = self._tables_of(slot)
            own[2 * self._count] = self._stand_for(slot, places % grid.slots)
            for k in range(self._count):
                for side, source in enumerate((x, weights)):
                    numbers = [
                        self._own(source, slot, k * grid.per_register + i)
                        for i in range(grid.per_register)
                    ]
                    spread = floats(numbers[0], grid.width)
                    for i, number in enumerate(numbers[1:], 1):
                        spread = where(places // grid.slots == i, number, spread)
                    own[2 * k + side] = spread

    def sum_of(self, term: _Term, slot: Value, scale: Value) -> _OfBatch:
        own, grid = self._tables_of(slot), self.grid
        decoded = scale * own[2 * self._count]
        terms = [term(decoded, own[2 * k], own[2 * k + 1]) for k in range(self._count)]
        return lambda batch: reduce(
            add, (permute(terms[i // grid.per_register], batch >> 4 * i) for i in range(grid.size))
        )

    def _tables_of(self, slot: Value) -> Rows:
        """Return registers of values and of weights in turn, and then one of levels."""
        return self._tables.part(slot, 2 * self._count + 1)


def _error(decoded: Value, value: Value, weight: Value) -> Value:
    miss = decoded - value
    return weight * miss * miss


def _size(decoded: Value, value: Value, weight: Value) -> Value:
    return weight * (decoded * decoded)
