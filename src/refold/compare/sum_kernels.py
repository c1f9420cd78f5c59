"""The loop that sums up a tile `x` against its quantized copy `y`, with `d = y - x`.

It decodes ggml's common types itself, from the table of their fields, so that `y` never reaches
memory. Other types come to it decoded.
"""

import math
import operator
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from refold.kernels.compiler import kernel
from refold.kernels.control import Run, loop
from refold.kernels.lanes import fold, pick
from refold.kernels.memory import Buffer, Pointer
from refold.kernels.rows import Rows, float_rows, one_row
from refold.kernels.small_floats import from_f16
from refold.kernels.trace import BYTE, FLOAT
from refold.kernels.values import (
    LANES,
    Value,
    Variable,
    floats,
    larger,
    listed,
    multiply_add,
    to_bits,
    to_floats,
    where,
    widen,
)
from refold.tensors.codecs.ggml.formats import Field, Format, format_of
from refold.tensors.codecs.ggml.meanings import Halves, Integers
from refold.tensors.index import Array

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
    of_rows = np.empty((_OF_A_ROW, rows), np.float32)
    of_stretches = np.empty((_OF_A_STRETCH, rows, stretches), np.float32)
    stored, blocks = other.ravel().view(np.uint8), width // values
    _sum_up(source, stored, terms, of_rows, of_stretches, blocks, ggml_type=ggml_type)
    # NumPy reduces short rows ten times as fast when they are stored by columns.
    return of_rows, of_stretches.mT.copy().mT


@kernel
def _sum_up(
    source: Buffer,
    other: Buffer,
    terms: Buffer,
    of_rows: Buffer,
    of_stretches: Buffer,
    blocks: Value,
    *,
    ggml_type: str | None,
) -> None:
    """Fill in the sums. `blocks` is the number of them in a stretch."""
    form, (_, rows, stretches) = format_of(ggml_type) if ggml_type else None, of_stretches.shape
    values, size = (form.values, form.size) if form else (LANES, 4 * LANES)
    low, high, of_value, of_offset, amount = (floats(terms[n]) for n in range(5))
    for row in loop(rows):
        sum_x, sum_d, unequal, excess = _zeros(_OF_A_ROW)
        for stretch in loop(row * stretches, (row + 1) * stretches):
            sum_xx, sum_xd, sum_dd, peak_x, peak_d = _zeros(_OF_A_STRETCH)
            for number in loop(stretch * blocks, (stretch + 1) * blocks):
                block = other.raw + number * size
                unpacked = form and _unpack(form, block, of_offset, amount)
                for run in loop(values // LANES):
                    x = source[Run(number * values + run * LANES)]
                    if unpacked:
                        group = run // (values // unpacked.groups // LANES)
                        level, scale = unpacked.levels[run], unpacked.scales.lane(0, group)
                        d = level * scale + unpacked.offsets.lane(0, group) - x
                        too_high = (to_bits(d) ^ to_bits(floats(scale))) >= 0
                        beyond = multiply_add(abs(x), -of_value, abs(d))
                        beyond = beyond - unpacked.reaches.lane(0, group)
                        excess.set(larger(excess, beyond), level != where(too_high, low, high))
                    else:
                        d = block.of(FLOAT, LANES)[0] - x
                    sum_x += x
                    sum_d += d
                    for held, a, b in ((sum_xx, x, x), (sum_xd, x, d), (sum_dd, d, d)):
                        held.set(multiply_add(a, b, held))
                    peak_x.set(larger(peak_x, abs(x)))
                    peak_d.set(larger(peak_d, abs(d)))
                    if source.dtype == np.float32:  # it matters only between sides of one type
                        unequal.set(unequal + 1, only=d != 0)
            sums = [sum_xx, sum_xd, sum_dd]
            _store(of_stretches + stretch, rows * stretches, sums, [peak_x, peak_d])
        _store(of_rows + row, rows, [sum_x, sum_d, unequal], [excess])


def _zeros(count: int) -> list[Variable]:
    return [Variable(floats(0.0)) for _ in range(count)]


def _store(first: Buffer, stride: Value, sums: list[Variable], peaks: list[Variable]) -> None:
    folded = [fold(v, operator.add) for v in sums] + [fold(v, larger) for v in peaks]
    for number, value in enumerate(folded):
        first[stride * number] = value


def _unpack(form: Format, block: Pointer, of_offset: Value, amount: Value) -> _Block:
    (scales, groups), (offsets, _) = (_product(form, block, key) for key in ("scales", "offsets"))
    levels = float_rows(form.values // LANES)
    for run in range(levels.count):
        levels[run] = _field(form.fields["codes"], block, form.size, run * LANES)
    reaches = where(scales != 0, abs(scales) * 0.5 + abs(offsets) * of_offset + amount, math.inf)
    return _Block(levels, one_row(scales), one_row(offsets), one_row(reaches), groups)


def _product(form: Format, block: Pointer, key: str) -> tuple[Value, int]:
    """Return a block's scales or offsets, one in each lane, and how many there are."""
    if key not in form.fields:
        return floats(0.0), 0
    whole, part = _field(form.fields[key], block, form.size), form.fields.get(f"sub{key}")
    return (_field(part, block, form.size) * whole, part.count) if part else (whole, 1)


def _field(field: Field, block: Pointer, size: int, start: int = 0) -> Value:
    """Return the elements from `start` on, as floats. Too few are repeated to fill the lanes."""
    places = field.mover.places[start : start + LANES]
    byte, bit = np.divmod(np.resize(places, (LANES, places.shape[1])), 8)
    joined = ((np.diff(byte) == 0) & (np.diff(bit) == 1)).all(axis=0)
    parts = []
    for first, stop in pairwise([0, *(np.flatnonzero(~joined) + 1).tolist(), places.shape[1]]):
        window = min(int(byte[:, first].min()), size - LANES)
        assert byte[:, first].max() < window + LANES
        part, order = (block + window).of(BYTE, LANES)[0], (byte[:, first] - window).tolist()
        part = widen(part if order == list(range(LANES)) else pick(part, order))
        part = part >> listed(bit[:, first].tolist()) if bit[:, first].any() else part
        part = part & (1 << stop - first) - 1
        parts.append(part << first if first else part)
    raw = reduce(operator.or_, parts)
    if isinstance(field.meaning, Halves):
        return from_f16(raw) * float(field.meaning.sign)
    if isinstance(field.meaning, Integers):
        return to_floats(raw + field.meaning.low if field.meaning.low else raw)
    return to_floats((raw ^ 128) - 128)  # signed bytes
