"""Many blocks at once, one in each lane, and the transposes between memory and lanes.

Code that is written for one block then runs on `LANES` of them, with `where` for a choice, and
every sum keeps its order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np

from refold.kernels.control import Run, index, loop
from refold.kernels.lanes import join, mask_bits, pick, shuffle
from refold.kernels.memory import Buffer, Pointer, scratch, table
from refold.kernels.small_floats import from_bf16
from refold.kernels.trace import FLOAT, INT, Type, emit, reserve_stack
from refold.kernels.values import LANES, Operand, Value, Variable, as_type, floats, from_bits, where

_LINE = 64  # bytes that the cache fetches together


class Rows(Pointer):
    """An array on the stack in which each element, a row, has a number for each lane."""

    def __init__(self, kind: Type, count: int, address: str | None = None) -> None:
        super().__init__(kind, address or reserve_stack(kind, count))
        self.count = count

    def __setitem__(self, place: Operand, value: Operand) -> None:
        """Volatile, or LLVM makes `rows[i] = where(...)` a masked store, which AMD does slowly."""
        emit(f"store volatile {as_type(value, self.type)}, ptr {(self + place).address}")

    def part(self, number: Operand, count: int) -> Rows:
        """Return one of the stretches of `count` rows."""
        return Rows(self.type, count, (self + number * count).address)

    def lane(self, row: Operand, lane: Operand) -> Value:
        return (self + row).of(self.type)[lane]

    def set_lane(self, row: Operand, lane: Operand, value: Operand) -> None:
        (self + row).of(self.type)[lane] = value


class Selection:
    """Some of the places `row * LANES + lane` of `rows` rows, in order.

    A loop over them has one end for the processor to miss, where `lanes_in` has one for each row.
    """

    def __init__(self, rows: int) -> None:
        self.rows, self.count = rows, Variable(index(0))
        self._places, bytes_ = scratch(np.int32, rows * LANES + 8), np.arange(256)
        self._set_bits = table(np.argsort(~bytes_[:, None] >> np.arange(8) & 1, kind="stable"))
        self._bit_counts = table(np.bitwise_count(bytes_))

    def select(self, mask_of: Callable[[Value], Value]) -> None:
        """Replace them by the lanes that are true in each row's mask."""
        self.count.set(0)
        for row in loop(self.rows):
            word = mask_bits(mask_of(row))
            for first in range(0, LANES, 8):
                byte = word >> first & 255
                lanes = self._set_bits.of(INT, 8)[byte]
                self._places[Run(self.count.get(), 8)] = lanes + (row * LANES + first)
                self.count += self._bit_counts[byte]

    def __getitem__(self, number: Value) -> Value:
        return self._places[number]

    def __iter__(self) -> Iterator[Value]:
        return map(self.__getitem__, loop(self.count))


def float_rows(count: int, width: int = LANES) -> Rows:
    return Rows(FLOAT.lanes(width), count)


def int_rows(count: int, width: int = LANES) -> Rows:
    return Rows(INT.lanes(width), count)


def one_row(value: Value) -> Rows:
    rows = Rows(value.type, 1)
    rows[0] = value
    return rows


def each(count: int, function: Callable[[Value], Value]) -> Rows:
    """Return the rows that `function` gives for the numbers below `count`."""
    for i in loop(count):
        value = function(i)
        rows = Rows(value.type if value.width else INT.lanes(LANES), count)
        rows[i] = value
    return rows


def total(count: Operand, term: Callable[[Value], Value]) -> Value:
    """Return the sum of the terms for the numbers below `count`, added in order."""
    result = Variable(floats(0))
    for i in loop(count):
        result += term(i)
    return result


def load_rows(source: Buffer, stride: Operand, count: int, ahead: Operand = 0) -> Rows:
    """Return `count` floats for each lane, a multiple of eight, from sources `stride` apart.

    Processors do not foresee reads that go down columns, so as many floats are fetched into the
    cache, in order, from `ahead` places on. Those may lie past the end.
    """
    rows, pairs = float_rows(count), source.dtype == ml_dtypes.bfloat16
    step = 8 if pairs else 4  # values in 16 bytes
    for i in loop(0, count, step):
        if pairs:  # half as many transposes, with two values in each word
            fours = [(source.raw + (i + lane * stride)).of(INT, 4)[0] for lane in range(LANES)]
        else:
            fours = [source[Run(i + lane * stride, 4)] for lane in range(LANES)]
        for j, row in enumerate(_transpose([join(fours[start::4]) for start in range(4)])):
            if pairs:
                rows[i + 2 * j], rows[i + 2 * j + 1] = from_bf16(row), from_bits(row & 0xFFFF0000)
            else:
                rows[i + j] = row
        for line in range(0, step * LANES, _LINE // source.dtype.itemsize):
            (source.raw + (ahead + i * LANES + line)).prefetch()
    return rows


def gather_rows(source: Buffer, starts: Value, count: int) -> Rows:
    """Return `count` values for each lane, from its own start. It is slower than `load_rows`."""
    return each(count, lambda i: (source + i).gather(starts))


def store_rows(target: Pointer, size: int, words: Rows) -> None:
    """Write each lane's first `size` bytes, one lane after another. Up to 15 more are spoiled."""
    for step in loop(words.count // 4):
        i = words.count - 4 - 4 * step  # backwards, so that what spills over is overwritten
        mixed = _transpose([words[i + j] for j in range(4)])
        for lane in range(LANES):
            four = pick(mixed[lane % 4], [lane // 4 * 4 + j for j in range(4)])
            (target + (4 * i + lane * size)).of(INT, 4)[0] = four


def least_of_each(keys: Rows, items: Rows) -> Value:
    """Return a lane for each of `LANES` rows: its item with the first of its least keys."""
    width = keys.type.width

    def halves(a: Value, b: Value, rows: int) -> list[Value]:
        """Return the earlier and the later lane of each pair that `rows` rows have left."""
        if rows <= 4:  # these stay within groups of four lanes
            starts = [s + i for s in range(0, width, 4) for i in (0, 2, width, width + 2)]
        else:
            starts = [s + i for s in range(0, 2 * width, 8) for i in range(4)]
        later = [start + (1 if rows <= 4 else 4) for start in starts]
        return [shuffle(a, b, places) for places in (starts, later)]

    def winners(first: int, rows: int) -> tuple[Value, Value]:
        if rows == 1:
            return keys[first], items[first]
        pairs = zip(winners(first, rows // 2), winners(first + rows // 2, rows // 2), strict=True)
        (key, later_key), (item, later_item) = (halves(*pair, rows) for pair in pairs)
        return where(later_key < key, later_key, key), where(later_key < key, later_item, item)

    return join([winners(first, width)[1] for first in range(0, LANES, width)])


def _transpose(rows: list[Value]) -> list[Value]:
    """Transpose four rows within each group of four lanes, which every SIMD unit does cheaply."""

    def mix(a: Value, b: Value, *places: int) -> Value:
        return shuffle(a, b, [group + place for group in range(0, LANES, 4) for place in places])

    result = []
    for i in (0, 2):
        ab, cd = (mix(a, b, i, LANES + i, i + 1, LANES + i + 1) for a, b in (rows[:2], rows[2:]))
        result += [mix(ab, cd, j, j + 1, LANES + j, LANES + j + 1) for j in (0, 2)]
    return result
