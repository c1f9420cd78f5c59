"""The grid of points that stand in for groups of 4 or 8 values, as tables in a kernel."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from refold.kernels.memory import Pointer, table
from refold.kernels.trace import INT, processor
from refold.kernels.values import (
    Value,
    at_least,
    at_most,
    floats,
    from_bits,
    larger,
    multiply_add,
    to_bits,
    to_floats,
    to_ints,
    where,
)
from refold.tensors.codecs.ggml.encoders.candidates import (
    COUNT_BITS,
    all_candidates,
    drop_shadowed,
    in_batches,
)
from refold.tensors.codecs.ggml.formats import codebook_entries

# A value this near to its level is nearest to it, however the errors are rounded.
_CLEARLY_NEAREST = 0.499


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
        self.slots = 32 // self.size  # the power of two that holds the levels
        self.width = processor().permute_width or 8  # candidates in a batch
        self.per_register = self.width // self.slots  # values whose errors fit in one
        places = np.arange(self.size)
        points = ((levels + places % self.per_register * self.slots) << 4 * places).sum(axis=1)
        codes = np.full(self.level_count**self.size, -1)
        codes[levels @ self.level_count**places] = np.arange(len(levels))
        candidates = all_candidates(levels, shells)
        self._has_short_lists = shells > 1  # no point shadows another of its own shell
        short = [drop_shadowed(candidates, levels)] if self._has_short_lists else []
        lists, batches = in_batches([*short, candidates], self.width)
        self.most_batches = int((lists % (1 << COUNT_BITS)).max())
        self._codes, self._lists = table(codes), table(lists)
        self._batches = table(points.astype(np.uint32)[batches]).of(INT, self.width)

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
        level: Value = points >> 4 * i & self.slots - 1
        return level

    def odd_multiple(self, points: Value, i: int) -> Value:
        """Return `2 * level + 1` as a float."""
        if i == self.size - 1:  # whose bits may reach the sign
            return to_floats(self.level(points, i) << 1 | 1)
        shifted = to_floats(points & self.slots - 1 << 4 * i)
        return multiply_add(shifted, floats(2 / 16**i), floats(1))

    def code(self, points: Value) -> Value:
        """Return the number by which a block refers to a point."""
        levels = [to_floats(self.level(points, i)) for i in range(self.size)]
        return self._codes.gather(self.pattern(levels))

    def entry(self, number: Value) -> Value:
        """Return what says where one list of candidates lies."""
        return self._lists[number]

    def batches(self, entry: Value) -> Pointer:
        return self._batches + (entry >> COUNT_BITS)

    @staticmethod
    def batch_count(entry: Value) -> Value:
        """Return how many batches must be weighed, which is none for a list of one point."""
        return entry & (1 << COUNT_BITS) - 1
