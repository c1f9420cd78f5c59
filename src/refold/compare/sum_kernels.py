"""The loop that sums up a tile `x` against its quantized copy `y`, with `d = y - x`.

It decodes ggml's common types itself, from the table of their fields, so that `y` never reaches
memory and numba is not loaded. Other types come to it decoded.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from refold.kernels.compiler import Kernel, host, once
from refold.kernels.memory import BYTE, Pointer, Rows, float_rows, one_row
from refold.kernels.values import (
    FLOAT,
    INDEX,
    INT,
    LANES,
    Value,
    Variable,
    builder,
    floats,
    from_bits,
    intrinsic,
    listed_ints,
    loop,
    to_bits,
    to_floats,
    where,
)
from refold.tensors.codecs.ggml.formats import Field, Format, format_of
from refold.tensors.codecs.ggml.meanings import Halves, Integers
from refold.tensors.index import Array

_SHORT = ir.IntType(16)
_OF_A_ROW, _OF_A_STRETCH = 4, 5


class _Block(NamedTuple):
    """A block on the stack. Its groups, which share a scale, have a lane each."""

    levels: Rows
    scales: Rows
    offsets: Rows
    reaches: Rows  # how far a value may lie from the nearest level
    groups: int


def sum_up(
    source: Array, other: Array, ggml_type: str | None, width: int, terms: Array
) -> tuple[Array, Array]:
    """Return sums for each row and for each stretch of `width` values, as `TileSums` has them.

    `source` is float32 or bfloat16. `other` is float32, or the blocks of `ggml_type`. `terms` are
    the lowest and the highest level, then a `Slack`.
    """
    (rows, cols), stretches = source.shape, source.shape[1] // width
    form = format_of(ggml_type) if ggml_type else None
    values, size = (form.values, form.size) if form else (LANES, 4 * LANES)
    # The kernel checks no bounds.
    assert cols % width == width % values == 0 and other.nbytes == source.size // values * size
    assert source.flags.c_contiguous and other.flags.c_contiguous
    of_rows = np.empty((_OF_A_ROW, rows), np.float32)
    of_stretches = np.empty((_OF_A_STRETCH, rows, stretches), np.float32)
    kernel = _kernel(source.itemsize, ggml_type)
    kernel(source, other, terms, of_rows, of_stretches, rows, stretches, width // values)
    # NumPy reduces short rows ten times as fast when they are stored by columns.
    return of_rows, of_stretches.mT.copy().mT


@once
def _kernel(source_bytes: int, ggml_type: str | None) -> Kernel:
    source = FLOAT if source_bytes == 4 else _SHORT
    pointers = [kind.as_pointer() for kind in (source, BYTE, FLOAT, FLOAT, FLOAT)]
    form = format_of(ggml_type) if ggml_type else None
    return Kernel(partial(_emit, form), [*pointers, INDEX, INDEX, INDEX], host())


def _emit(form: Format | None, *arguments: Any) -> None:
    source, other, terms, of_rows, of_stretches = map(Pointer, arguments[:5])
    rows, stretches, blocks = map(Value, arguments[5:])
    values, size = (form.values, form.size) if form else (LANES, 4 * LANES)
    low, high, of_value, of_offset, amount = (floats(terms[n]) for n in range(5))
    for row in loop(rows):
        sum_x, sum_d, unequal, excess = _zeros(_OF_A_ROW)
        for stretch in loop(row * stretches, (row + 1) * stretches):
            sum_xx, sum_xd, sum_dd, peak_x, peak_d = _zeros(_OF_A_STRETCH)
            for number in loop(stretch * blocks, (stretch + 1) * blocks):
                block = other + number * size
                unpacked = form and _unpacked(form, block, of_offset, amount)
                for run in loop(values // LANES):
                    x = _loaded(source + (number * values + run * LANES))
                    if unpacked:
                        group = run // (values // unpacked.groups // LANES)
                        level, scale = unpacked.levels[run], unpacked.scales.lane(0, group)
                        d = level * scale + unpacked.offsets.lane(0, group) - x
                        too_high = (to_bits(d) ^ to_bits(floats(scale))) >= 0
                        beyond = _times_plus(abs(x), -of_value, abs(d))
                        beyond = beyond - unpacked.reaches.lane(0, group)
                        excess.set(_larger(excess, beyond), level != where(too_high, low, high))
                    else:
                        d = block.of(FLOAT, LANES)[0] - x
                    sum_x += x
                    sum_d += d
                    for held, a, b in ((sum_xx, x, x), (sum_xd, x, d), (sum_dd, d, d)):
                        held.set(_times_plus(a, b, held))
                    peak_x.set(_larger(peak_x, abs(x)))
                    peak_d.set(_larger(peak_d, abs(d)))
                    if source.type == FLOAT:  # it matters only between sides of one type
                        unequal.set(unequal + 1, only=d != 0)
            sums = [sum_xx, sum_xd, sum_dd]
            _store(of_stretches + stretch, rows * stretches, sums, [peak_x, peak_d])
        _store(of_rows + row, rows, [sum_x, sum_d, unequal], [excess])


def _times_plus(a: Value, b: Value, c: Value) -> Value:
    return Value(intrinsic(f"fmuladd.v{LANES}f32", a.type, a.code, b.code, c.code))


def _zeros(count: int) -> list[Variable]:
    return [Variable(floats(0.0)) for _ in range(count)]


def _larger(a: Value, b: Value) -> Value:
    return where(a > b, a, b)


def _store(first: Pointer, stride: Value, sums: list[Variable], peaks: list[Variable]) -> None:
    folded = [_folded(v, operator.add) for v in sums] + [_folded(v, _larger) for v in peaks]
    for number, value in enumerate(folded):
        first[stride * number] = value


def _folded(lanes: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while half := lanes.type.count // 2:
        lanes = combine(*(_picked(lanes, list(range(n, n + half))) for n in (0, half)))
    return Value(builder().extract_element(lanes.code, INT(0)))


def _picked(lanes: Value, places: list[int]) -> Value:
    return Value(builder().shuffle_vector(lanes.code, lanes.code, listed_ints(places).code))


def _widened(lanes: Value) -> Value:
    return Value(builder().zext(lanes.code, ir.VectorType(INT, LANES)))


def _loaded(source: Pointer) -> Value:
    lanes = source.of(source.type, LANES)[0]
    return lanes if source.type == FLOAT else from_bits(_widened(lanes) << 16)


def _unpacked(form: Format, block: Pointer, of_offset: Value, amount: Value) -> _Block:
    (scales, groups), (offsets, _) = (_product(form, block, key) for key in ("scales", "offsets"))
    levels = float_rows(form.values // LANES)
    for run in range(levels.count):
        levels[run] = _field(form.fields["codes"], block, form.size, run * LANES)
    reaches = where(scales != 0, abs(scales) * 0.5 + abs(offsets) * of_offset + amount, math.inf)
    return _Block(levels, one_row(scales), one_row(offsets), one_row(reaches), groups)


def _product(form: Format, block: Pointer, key: str) -> tuple[Value, int]:
    """A block's scales or offsets, one in each lane, and how many there are."""
    if key not in form.fields:
        return floats(0.0), 0
    whole, part = _field(form.fields[key], block, form.size), form.fields.get(f"sub{key}")
    return (_field(part, block, form.size) * whole, part.count) if part else (whole, 1)


def _field(field: Field, block: Pointer, size: int, start: int = 0) -> Value:
    """The elements from `start` on, as floats. Too few are repeated to fill the lanes."""
    places = field.mover.places[start : start + LANES]
    byte, bit = np.divmod(np.resize(places, (LANES, places.shape[1])), 8)
    joined = ((np.diff(byte) == 0) & (np.diff(bit) == 1)).all(axis=0)
    parts = []
    for first, stop in pairwise([0, *(np.flatnonzero(~joined) + 1).tolist(), places.shape[1]]):
        window = min(int(byte[:, first].min()), size - LANES)
        assert byte[:, first].max() < window + LANES
        part, order = (block + window).of(BYTE, LANES)[0], (byte[:, first] - window).tolist()
        part = _widened(part if order == list(range(LANES)) else _picked(part, order))
        part = part >> listed_ints(bit[:, first].tolist()) if bit[:, first].any() else part
        part = part & _same((1 << stop - first) - 1)
        parts.append(part << _same(first) if first else part)
    raw = reduce(operator.or_, parts)
    if isinstance(field.meaning, Halves):
        return _half(raw) * float(field.meaning.sign)
    if isinstance(field.meaning, Integers):
        return to_floats(raw + _same(field.meaning.low) if field.meaning.low else raw)
    return to_floats((raw ^ 128) - 128)  # signed bytes


def _same(number: int) -> Value:
    return listed_ints([number] * LANES)


def _half(raw: Value) -> Value:
    magnitude = raw & 0x7FFF
    normal = (magnitude << 13) + where(magnitude >= 0x7C00, 0x70000000, 0x38000000)
    subnormal = to_bits(to_floats(magnitude) * 2.0**-24)
    return from_bits(where(magnitude < 0x400, subnormal, normal) | (raw & 0x8000) << 16)
