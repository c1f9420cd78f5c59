"""Wraps an encoder in a kernel that loads blocks into lanes and packs the fields that it gives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refold.kernels.compiler import Kernel, Processor, once
from refold.kernels.memory import BYTE, Pointer, Rows, int_rows, load_rows, store_rows, table
from refold.kernels.values import FLOAT, INDEX, LANES, Value, Variable, floats, loop, to_floats
from refold.tensors.codecs.ggml.encoders import iq1, iq4, k_types, plain
from refold.tensors.codecs.ggml.encoders.signed_grids import signed_grid
from refold.tensors.codecs.ggml.encoders.steps import Block, Fields
from refold.tensors.codecs.ggml.formats import Format, format_of
from refold.tensors.index import Array

_ENCODERS: dict[str, Callable[[Block], Fields]] = {
    "Q1_0": plain.q1_0,
    "Q4_0": partial(plain.centred, bits=4),
    "Q4_1": partial(plain.with_offset, bits=4),
    "Q5_0": partial(plain.centred, bits=5),
    "Q5_1": partial(plain.with_offset, bits=5),
    "Q8_0": plain.q8_0,
    "MXFP4": plain.mxfp4,
    "TQ1_0": plain.tq1_0,
    "TQ2_0": plain.tq2_0,
    "Q2_K": partial(k_types.with_offsets, bits=2),
    "Q3_K": k_types.q3_k,
    "Q4_K": partial(k_types.with_offsets, bits=4),
    "Q5_K": partial(k_types.with_offsets, bits=5),
    "Q6_K": k_types.q6_k,
    "IQ1_S": iq1.iq1_s,
    "IQ1_M": iq1.iq1_m,
    **{
        name: partial(signed_grid, name=name)
        for name in ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
    },
    "IQ4_NL": iq4.iq4_nl,
    "IQ4_XS": iq4.iq4_xs,
}
_WEIGH_BY_ROW = ("Q4_0", "Q4_1", "Q5_0", "Q5_1")
_FLOATS = FLOAT.as_pointer()


def run_encoder(name: str, values: Array, importance: Array | None, processor: Processor) -> Array:
    """A row of bytes for each row of a contiguous float32 matrix."""
    form = format_of(name)
    # The kernels check no bounds.
    assert values.dtype == np.float32 and values.flags.c_contiguous
    assert values.shape[1] % form.values == 0
    assert importance is None or importance.dtype == np.float32
    blocks, per_row = values.reshape(-1, form.values), values.shape[1] // form.values
    kernel = _encoder(name, importance is not None, processor)
    weights = variances = np.empty(0, np.float32)
    if importance is not None:  # repeated, so that the lanes can start at any block of a row
        weights = np.resize(importance, (per_row + LANES, form.values))
        if name in _WEIGH_BY_ROW:
            variances = np.pad(_row_variances(values, processor).repeat(per_row), (0, LANES))
    out = np.empty((len(blocks) + LANES + 1, form.size), np.uint8)
    for start, batch in _in_whole_lanes(blocks):
        kernel(batch, weights, variances[start:], out[start:], len(batch), start, per_row)
    return out[: len(blocks)].reshape(len(values), per_row * form.size)


def _in_whole_lanes(rows: Array) -> list[tuple[int, Array]]:
    """Runs of a multiple of `LANES` rows, and where they start. The last may be filled up."""
    whole = len(rows) // LANES * LANES
    rest = [(whole, np.resize(rows[whole:], (LANES, rows.shape[1])))] if whole < len(rows) else []
    return [(0, rows[:whole]), *rest]


@once
def _encoder(name: str, weighted: bool, processor: Processor) -> Kernel:
    form = format_of(name)
    size = form.values

    def emit(*arguments: Any) -> None:
        values, weights, variances, out = map(Pointer, arguments[:4])
        count, start, per_row = map(Value, arguments[4:])
        for first in loop(0, count, LANES):
            x = load_rows(values + first * size, size, size, ahead=LANES * size)
            importance = variance = None
            if weighted:
                importance = load_rows(weights + (start + first) % per_row * size, size, size, 0)
                if name in _WEIGH_BY_ROW:
                    variance = (variances + first).of(FLOAT, LANES)[0]
            fields = _ENCODERS[name](Block(x, importance, variance))
            store_rows(out + first * form.size, form.size, _packed(form, fields))

    return Kernel(emit, [_FLOATS] * 3 + [BYTE.as_pointer()] + [INDEX] * 3, processor)


def _packed(form: Format, fields: Fields) -> Rows:
    """The block's 32-bit words, with each field's bits where `formats` says that they lie."""
    words = int_rows(-(-form.size // 16) * 4)
    for i in loop(words.count):
        words[i] = 0
    for key, field in form.fields.items():
        rows = fields[key]
        moves = _moves(field.mover.places.reshape(rows.count, -1))
        listed = table(moves)
        for i in loop(0, moves.size, 5):
            row, low, mask, word, shift = (listed[i + j] for j in range(5))
            words[word] |= (rows[row] >> low & mask) << shift
    return words


def _moves(places: Array) -> Array:
    """For each run of bits that stays together: its row, low bit and mask, its word and shift."""
    starts = (np.diff(places, axis=1, prepend=-2) != 1) | (places % 32 == 0)
    rows, lows = np.nonzero(starts)
    widths = np.diff(np.flatnonzero(starts), append=places.size)
    return np.stack([rows, lows, (1 << widths) - 1, *np.divmod(places[starts], 32)], axis=1)


def _row_variances(values: Array, processor: Processor) -> Array:
    """Each row's mean square, added up from left to right as ggml does."""
    kernel = _variance_kernel(processor)
    variances = np.empty(len(values) + LANES, np.float32)
    for start, batch in _in_whole_lanes(values):
        kernel(batch, variances[start:], *batch.shape)
    return variances[: len(values)]


@once
def _variance_kernel(processor: Processor) -> Kernel:
    def emit(*arguments: Any) -> None:
        values, out = map(Pointer, arguments[:2])
        rows, cols = map(Value, arguments[2:])
        for first in loop(0, rows, LANES):
            squares = Variable(floats(0))
            for start in loop(0, cols, 32):
                x = load_rows(values + (first * cols + start), cols, 32, ahead=0)
                for i in loop(32):
                    squares += x[i] * x[i]
            (out + first).of(FLOAT, LANES)[0] = squares / to_floats(cols)

    return Kernel(emit, [_FLOATS] * 2 + [INDEX] * 2, processor)
