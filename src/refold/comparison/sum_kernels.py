"""The loop that sums up a tile `x` against its quantized copy `y`, with `d = y - x`.

It decodes ggml's common types itself, from the table of their fields, so that `y` never reaches
memory and numba is not loaded. Other types come to it decoded.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from refold.codecs.ggml.encoders.simd.compiler import Kernel, host
from refold.codecs.ggml.encoders.simd.memory import BYTE, Pointer
from refold.codecs.ggml.encoders.simd.values import (
    FLOAT,
    INDEX,
    INT,
    LANES,
    Value,
    Variable,
    builder,
    floats,
    from_bits,
    ints,
    listed_ints,
    loop,
    to_bits,
    to_floats,
    where,
)
from refold.codecs.ggml.formats import Field, Format, format_of
from refold.codecs.ggml.meanings import Halves, Integers
from refold.lazy.index import Array

_SHORT = ir.IntType(16)
_OF_A_ROW, _OF_A_STRETCH = 7, 4
_compiling = Lock()


class _Run(NamedTuple):
    """`LANES` quantized values, and the way that they were stored where that is known."""

    values: Value
    levels: Value | None = None
    scale: Value | None = None
    offset: Value | None = None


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
    with _compiling:
        kernel = _kernel(source.itemsize, ggml_type)
    kernel(source, other, terms, of_rows, of_stretches, rows, stretches, width // values)
    return of_rows, of_stretches


@cache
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
        sum_x, sum_d, sum_yy, sum_xd, unequal, peak_y, excess = _zeros(_OF_A_ROW)
        for stretch in loop(row * stretches, (row + 1) * stretches):
            sum_xx, sum_dd, peak_x, peak_d = _zeros(_OF_A_STRETCH)
            for block in loop(stretch * blocks, (stretch + 1) * blocks):
                for number, run in enumerate(_runs(form, other + block * size)):
                    x, y = _loaded(source + (block * values + number * LANES)), run.values
                    d = y - x
                    sum_x += x
                    sum_d += d
                    sum_xx += x * x
                    sum_yy += y * y
                    sum_xd += x * d
                    sum_dd += d * d
                    unequal.set(unequal + 1, only=d != 0)
                    for peak, value in ((peak_x, x), (peak_y, y), (peak_d, d)):
                        peak.set(_larger(peak, abs(value)))
                    if run.levels is not None and run.scale is not None:
                        reach = abs(run.scale) * 0.5 + amount
                        if run.offset is not None:
                            reach = reach + abs(run.offset) * of_offset
                        too_high = (to_bits(d) ^ to_bits(run.scale)) >= 0
                        can_move = run.levels != where(too_high, low, high)
                        beyond = abs(d) - abs(x) * of_value - reach
                        excess.set(_larger(excess, beyond), only=can_move & (run.scale != 0))
            _store(of_stretches + stretch, rows * stretches, [sum_xx, sum_dd], [peak_x, peak_d])
        _store(of_rows + row, rows, [sum_x, sum_d, sum_yy, sum_xd, unequal], [peak_y, excess])


def _zeros(count: int) -> list[Variable]:
    return [Variable(floats(0.0)) for _ in range(count)]


def _larger(a: Value, b: Value) -> Value:
    return where(a > b, a, b)


def _store(first: Pointer, stride: Value, sums: list[Variable], peaks: list[Variable]) -> None:
    folded = [_folded(v, Value.__add__) for v in sums] + [_folded(v, _larger) for v in peaks]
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


def _runs(form: Format | None, block: Pointer) -> Iterator[_Run]:
    if form is None:
        yield _Run(block.of(FLOAT, LANES)[0])
        return
    (scales, groups), (offsets, _) = (_product(form, block, key) for key in ("scales", "offsets"))
    assert scales is not None
    for start in range(0, form.values, LANES):
        levels = _field(form.fields["codes"], block, form.size, start)
        group = [start * groups // form.values] * LANES
        scale = _picked(scales, group)
        offset = None if offsets is None else _picked(offsets, group)
        values = levels * scale if offset is None else levels * scale + offset
        yield _Run(values, levels, scale, offset)


def _product(form: Format, block: Pointer, key: str) -> tuple[Value | None, int]:
    """A block's scales or offsets, one in each lane, and how many there are."""
    if key not in form.fields:
        return None, 0
    whole, part = _field(form.fields[key], block, form.size), form.fields.get(f"sub{key}")
    return (_field(part, block, form.size) * whole, part.count) if part else (whole, 1)


def _field(field: Field, block: Pointer, size: int, start: int = 0) -> Value:
    """The elements from `start` on, as floats. Too few are repeated to fill the lanes."""
    places = field.mover.places[start : start + LANES]
    byte, bit = np.divmod(np.resize(places, (LANES, places.shape[1])), 8)
    joined = ((np.diff(byte) == 0) & (np.diff(bit) == 1)).all(axis=0)
    raw = ints(0)
    for first, stop in pairwise([0, *(np.flatnonzero(~joined) + 1).tolist(), places.shape[1]]):
        window = min(int(byte[:, first].min()), size - LANES)
        assert byte[:, first].max() < window + LANES
        picked = _picked((block + window).of(BYTE, LANES)[0], (byte[:, first] - window).tolist())
        part = _widened(picked) >> listed_ints(bit[:, first].tolist())
        raw = raw | (part & (1 << stop - first) - 1) << first
    if isinstance(field.meaning, Halves):
        return _half(raw) * float(field.meaning.sign)
    if isinstance(field.meaning, Integers):
        return to_floats(raw * field.meaning.step + field.meaning.low)
    return to_floats((raw ^ 128) - 128)  # signed bytes


def _half(raw: Value) -> Value:
    magnitude = raw & 0x7FFF
    normal = (magnitude << 13) + where(magnitude >= 0x7C00, 0x70000000, 0x38000000)
    subnormal = to_bits(to_floats(magnitude) * 2.0**-24)
    return from_bits(where(magnitude < 0x400, subnormal, normal) | (raw & 0x8000) << 16)
