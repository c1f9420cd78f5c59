"""The search for a group's scale: every candidate is rounded with feedback, and the best kept."""

from itertools import pairwise

import numpy as np

from refold.kernels.compiler import kernel
from refold.kernels.control import loop, runs
from refold.kernels.memory import Buffer
from refold.kernels.rows import float_rows
from refold.kernels.values import (
    Value,
    Variable,
    at_least,
    at_most,
    floats,
    ints,
    rint_small,
    where,
)
from refold.tensors.index import Array

Levels = tuple[float, ...]  # rising
_AT_ONCE = 4  # columns whose sums advance together, which hides the latency of each addition


def search_group(
    aim: Array, factor: Array, scales: Array, offsets: Array, levels: Levels
) -> tuple[Array, Array]:
    """Return the level of each value, and each row's choice among the candidates.

    A value is `level * scale + offset`. `scales` and `offsets` have a row for each candidate.
    """
    size, rows = aim.shape
    assert size % _AT_ONCE == 0 and factor.shape == (size, size)  # the kernel checks no bounds
    assert scales.shape == offsets.shape == (len(scales), rows)
    diagonal = factor.diagonal()
    inputs = (aim, factor / diagonal, np.square(diagonal / diagonal.max()), scales, offsets)
    found, choice = np.empty(aim.shape, np.float32), np.empty(rows, np.int32)
    arrays = (np.ascontiguousarray(each, np.float32) for each in inputs)
    _search(*arrays, found, choice, size=size, levels=levels)
    return found, choice


def _nearest_level(value: Value, levels: Levels) -> Value:
    if len(levels) == 1:
        return floats(levels[0])
    if all(high - low == 1 for low, high in pairwise(levels)):
        return rint_small(at_most(at_least(value, levels[0]), levels[-1]))
    middle = len(levels) // 2
    below, above = (_nearest_level(value, half) for half in (levels[:middle], levels[middle:]))
    return where(value < (levels[middle - 1] + levels[middle]) / 2, below, above)


@kernel
def _search(
    aims: Buffer,
    gains: Buffer,
    weights: Buffer,
    scales: Buffer,
    offsets: Buffer,
    found: Buffer,
    choices: Buffer,
    *,
    size: int,
    levels: Levels,
) -> None:
    """Search the codes of one block. Each lane has one row of the matrix."""
    aim, errors, tried, kept = (float_rows(size) for _ in range(4))

    def round_with_feedback(scale: Value, offset: Value) -> Value:
        cost, inverse = Variable(floats(0)), where(scale != 0, 1 / scale, 0)
        for done in loop(0, size, _AT_ONCE):
            first = size - _AT_ONCE - done
            targets = [Variable(aim[first + n]) for n in range(_AT_ONCE)]
            for later in loop(first + _AT_ONCE, size):
                for n, target in enumerate(targets):
                    target.set(target + errors[later] * gains[later * size + first + n])
            for n in reversed(range(_AT_ONCE)):
                column = first + n
                tried[column] = level = _nearest_level((targets[n] - offset) * inverse, levels)
                value = level * scale + offset
                errors[column] = error = aim[column] - value
                miss = targets[n] - value
                cost += miss * miss * weights[column]
                for earlier, target in enumerate(targets[:n]):
                    target.set(target + error * gains[column * size + first + earlier])
        return cost

    for run in runs(choices.size):
        for column in loop(size):
            aim[column], kept[column] = aims.row(column)[run], levels[0]
        least, choice = Variable(floats(np.inf)), Variable(ints(0))
        for number in loop(scales.shape[0]):
            cost = round_with_feedback(scales.row(number)[run], offsets.row(number)[run])
            better = cost < least
            least.set(cost, only=better)
            choice.set(ints(number), only=better)
            for column in loop(size):
                kept[column] = where(better, tried[column], kept[column])
        for column in loop(size):
            found.row(column)[run] = kept[column]
        choices[run] = choice
