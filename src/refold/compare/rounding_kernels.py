"""The loop that finds the codes which are not the nearest to their values."""

import numpy as np

from refold.kernels.compiler import kernel
from refold.kernels.control import index, lanes_in, loop, runs, when
from refold.kernels.lanes import any_lane
from refold.kernels.memory import Buffer
from refold.kernels.values import Value, Variable, ints, smaller, where
from refold.tensors.index import Array


def count_misrounded(
    source: Array,
    rows: Array,
    codes: Array,
    scales: Array,
    offsets: Array,
    bounds: Array,
    group: int,
    slack: Array,
    refits: bool,
) -> tuple[int, int, int]:
    """Return how many codes of `rows` are misrounded, the first's place, and how many refitted.

    With `refits`, a group whose codes are in the order of its values is refitted, not misrounded.
    """
    decoded = np.empty(group, np.float32) if refits else None
    arrays = map(np.ascontiguousarray, (source, rows, codes, scales, offsets, bounds, slack))
    misrounded, first, refitted = _count(*arrays, group, decoded)
    return misrounded, first, refitted


@kernel
def _count(
    source: Buffer,
    rows: Buffer,
    codes: Buffer,
    scales: Buffer,
    offsets: Buffer,
    bounds: Buffer,
    slack: Buffer,
    group: Value,
    decoded: Buffer | None,
) -> tuple[Value, Value, Value]:
    cols = source.shape[1]
    of_value, of_offset, amount, noise = (slack[n] for n in range(4))
    levels, least, most = (bounds.row(n) for n in range(3))
    misrounded, first, refitted = (Variable(index(n)) for n in (0, -1, 0))
    for row in (rows[i] for i in loop(rows.size)):
        for number in loop(scales.shape[1]):
            scale, offset, start = scales.row(row)[number], offsets.row(row)[number], number * group
            values, chosen = source.row(row) + start, codes.row(row) + start
            count = where(scale != 0, smaller(group, cols - start), 0)
            inverse, wrong, place = 1 / scale, Variable(index(0)), Variable(index(0))
            room = (abs(offset) * of_offset + amount) * abs(inverse)
            for run in runs(count):
                value, code = values[run], chosen[run]
                level, reach = (value - offset) * inverse, room + abs(value * inverse) * of_value
                off = (level + reach < least.gather(code)) | (level - reach > most.gather(code))
                for lane in lanes_in(off & run.mask):
                    place.set(run.start + lane, only=wrong == 0)
                    wrong += 1
            if decoded:
                with when(wrong > 0):
                    for i in loop(count):
                        decoded[i] = levels[chosen[i]] * scale
                    with when(~_order_is_broken(values, decoded, count, noise)):
                        refitted += count
                        wrong.set(0)
            first.set(row * cols + start + place, only=(wrong > 0) & (first < 0))
            misrounded += wrong
    return misrounded, first, refitted


def _order_is_broken(x: Buffer, y: Buffer, count: Value, noise: Value) -> Value:
    """Return whether a smaller value got a larger code."""
    inversions = Variable(ints(0))
    for run in runs(count):
        xs, ys = x[run], y[run]
        for i in loop(count):
            inversions.set(1, only=(xs > x[i] + 2 * noise) & (ys < y[i]) & run.mask)
    return any_lane(inversions != 0)
