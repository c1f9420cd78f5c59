"""Arrays in a kernel, and the transposes between blocks in memory and blocks in lanes."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from refold.kernels.compiler import current
from refold.kernels.values import (
    FLOAT,
    INDEX,
    INT,
    LANES,
    Operand,
    Value,
    as_type,
    builder,
    intrinsic,
    loop,
    on_stack,
    shuffled,
    where,
)

BYTE = ir.IntType(8)


class Pointer:
    """Consecutive values of one type, with no check of bounds. `pointer + n` skips n of them."""

    def __init__(self, address: Any) -> None:
        self.address, self.type = address, address.type.pointee

    def __add__(self, count: Operand) -> Pointer:
        return Pointer(builder().gep(self.address, [as_type(count, INDEX)]))

    def __getitem__(self, place: Operand) -> Value:
        code = builder().load((self + place).address, align=1)
        return Value(builder().sext(code, INDEX) if self.type == INT else code)

    def __setitem__(self, place: Operand, value: Operand) -> None:
        builder().store(as_type(value, self.type), (self + place).address, align=1)

    def of(self, element: Any, width: int = 0) -> Pointer:
        """The same memory as single numbers of this type, or as lanes of them."""
        kind = ir.VectorType(element, width) if width else element
        return Pointer(builder().bitcast(self.address, kind.as_pointer()))

    def gather(self, places: Value) -> Value:
        """The int32 at each lane's place."""
        found = places.type(None)
        for lane in map(INT, range(places.type.count)):
            address = builder().gep(self.address, [builder().extract_element(places.code, lane)])
            found = builder().insert_element(found, builder().load(address), lane)
        return Value(found)


class Rows(Pointer):
    """An array on the stack in which each element, a row, has a number for each lane."""

    def __init__(self, address: Any, count: int) -> None:
        super().__init__(address)
        self.count = count

    def part(self, number: Operand, count: int) -> Rows:
        """One of the runs of `count` rows."""
        return Rows((self + number * count).address, count)

    def lane(self, row: Operand, lane: Operand) -> Value:
        return (self + row).of(self.type.element)[lane]

    def set_lane(self, row: Operand, lane: Operand, value: Operand) -> None:
        (self + row).of(self.type.element)[lane] = value


def float_rows(count: int, width: int = LANES) -> Rows:
    return Rows(on_stack(ir.VectorType(FLOAT, width), count), count)


def int_rows(count: int, width: int = LANES) -> Rows:
    return Rows(on_stack(ir.VectorType(INT, width), count), count)


def one_row(value: Value) -> Rows:
    rows = Rows(on_stack(value.type), 1)
    rows[0] = value
    return rows


def table(numbers: NDArray[Any]) -> Pointer:
    """Integers for the kernel to read, as int32, starting on a cache line."""
    spare = np.empty(numbers.size + 16, np.int32)
    aligned = spare[-spare.ctypes.data % 64 // 4 :][: numbers.size]
    aligned[:] = numbers.ravel()
    current.get().tables.append(aligned)
    return Pointer(builder().inttoptr(INDEX(aligned.ctypes.data), INT.as_pointer()))


def load_rows(source: Pointer, stride: Operand, count: int, ahead: Operand) -> Rows:
    """`count` floats for each lane, whose sources lie `stride` apart.

    Processors do not foresee reads that go down columns, so as many floats are fetched into the
    cache, in order, from `ahead` places on. Those may lie past the end.
    """
    rows = float_rows(count)
    for i in loop(0, count, 4):
        fours = [(source + (i + lane * stride)).of(FLOAT, 4)[0].code for lane in range(LANES)]
        for j, row in enumerate(_transposed([_joined(fours[start::4]) for start in range(4)])):
            rows[i + j] = Value(row)
        for line in range(0, 4 * LANES, 16):
            address = (source + (ahead + i * LANES + line)).of(BYTE).address
            intrinsic("prefetch.p0", ir.VoidType(), address, INT(0), INT(3), INT(1))
    return rows


def store_rows(target: Pointer, size: int, words: Rows) -> None:
    """Each lane's first `size` bytes, one lane after another. Up to 15 more bytes are spoiled."""
    for step in loop(words.count // 4):
        i = words.count - 4 - 4 * step  # backwards, so that what spills over is overwritten
        mixed = _transposed([words[i + j].code for j in range(4)])
        for lane in range(LANES):
            four = shuffled(mixed[lane % 4], mixed[0], [lane // 4 * 4 + j for j in range(4)])
            (target + (4 * i + lane * size)).of(INT, 4)[0] = Value(four)


def least_of_each(keys: Rows, items: Rows) -> Value:
    """A lane for each of `LANES` rows: its item that goes with the first of its least keys."""
    width = keys.type.count

    def halves(a: Value, b: Value, rows: int) -> list[Value]:
        """Of the lanes that each of `rows` rows has left, the earlier and later of each pair."""
        if rows <= 4:  # these stay within groups of four lanes
            starts = [s + i for s in range(0, width, 4) for i in (0, 2, width, width + 2)]
        else:
            starts = [s + i for s in range(0, 2 * width, 8) for i in range(4)]
        later = [start + (1 if rows <= 4 else 4) for start in starts]
        return [Value(shuffled(a.code, b.code, places)) for places in (starts, later)]

    def winners(first: int, rows: int) -> tuple[Value, Value]:
        if rows == 1:
            return keys[first], items[first]
        pairs = zip(winners(first, rows // 2), winners(first + rows // 2, rows // 2), strict=True)
        (key, later_key), (item, later_item) = (halves(*pair, rows) for pair in pairs)
        return where(later_key < key, later_key, key), where(later_key < key, later_item, item)

    return Value(_joined([winners(first, width)[1].code for first in range(0, LANES, width)]))


def _joined(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    low, high = _joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :])
    return shuffled(low, high, list(range(2 * low.type.count)))


def _transposed(rows: list[Any]) -> list[Any]:
    """Four rows, transposed within each group of four lanes, which every SIMD unit does cheaply."""

    def mixed(a: Any, b: Any, *places: int) -> Any:
        return shuffled(a, b, [group + place for group in range(0, LANES, 4) for place in places])

    result = []
    for i in (0, 2):
        ab, cd = (mixed(*pair, i, LANES + i, i + 1, LANES + i + 1) for pair in (rows[:2], rows[2:]))
        result += [mixed(ab, cd, j, j + 1, LANES + j, LANES + j + 1) for j in (0, 2)]
    return result
