"""Wraps an encoder in a kernel that loads blocks into lanes and packs the fields that it gives."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from refold.kernels.compiler import kernel
from refold.kernels.control import Run, loop
from refold.kernels.memory import Buffer, table
from refold.kernels.rows import Rows, int_rows, load_rows, store_rows
from refold.kernels.values import LANES, Value, Variable, floats, to_floats
from refold.tensors.codec import BF16, F32
from refold.tensors.codecs.ggml.encoders import iq1, iq4, k_types, plain
from refold.tensors.codecs.ggml.encoders.signed_grids import signed_grid
from refold.tensors.codecs.ggml.encoders.steps import Block, Fields
from refold.tensors.codecs.ggml.formats import Format, format_of
from refold.tensors.index import Array

_ENCODERS: dict[str, Callable[[Block], Fields]] = {
    "Q1_0": plain.q1_0,
    "Q4_0": partial(plain.without_offset, bits=4),
    "Q4_1": partial(plain.with_offset, bits=4),
    "Q5_0": partial(plain.without_offset, bits=5),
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


def run_encoder(name: str, values: Array, importance: Array | None) -> Array:
    """Return a row of bytes for each row of a contiguous matrix of float32 or bfloat16."""
    form = format_of(name)
    # The kernels check no bounds.
    assert values.dtype in (F32.dtype, BF16.dtype) and values.flags.c_contiguous
    assert values.shape[1] % form.values == 0
    assert importance is None or importance.dtype == np.float32
    blocks, per_row = values.reshape(-1, form.values), values.shape[1] // form.values
    weights = variances = None
    if importance is not None:  # repeated, so that the lanes can start at any block of a row
        weights = np.resize(importance, (per_row + LANES, form.values))
        if name in _WEIGH_BY_ROW:
            variances = np.pad(_row_variances(values).repeat(per_row), (0, LANES))
    out = np.empty((len(blocks) + LANES + 1, form.size), np.uint8)
    for start, batch in _in_whole_lanes(blocks):
        rest = None if variances is None else variances[start:]
        _encode(batch, weights, rest, out[start:], start, per_row, name=name)
    return out[: len(blocks)].reshape(len(values), per_row * form.size)


def _in_whole_lanes(rows: Array) -> list[tuple[int, Array]]:
    """Return batches of a multiple of `LANES` rows, and their starts. The last may be filled up."""
    whole = len(rows) // LANES * LANES
    rest = [(whole, np.resize(rows[whole:], (LANES, rows.shape[1])))] if whole < len(rows) else []
    return [(0, rows[:whole]), *rest]


@kernel
def _encode(
    blocks: Buffer,
    weights: Buffer | None,
    variances: Buffer | None,
    out: Buffer,
    start: Value,
    per_row: Value,
    *,
    name: str,
) -> None:
    """Encode the blocks, of which the first is number `start` from the beginning of a row."""
    form = format_of(name)
    size = form.values
    for first in loop(0, blocks.shape[0], LANES):
        x = load_rows(blocks + first * size, size, size, ahead=LANES * size)
        importance = None
        if weights:
            importance = load_rows(weights + (start + first) % per_row * size, size, size)
        fields = _ENCODERS[name](Block(x, importance, variances[Run(first)] if variances else None))
        store_rows(out.raw + first * form.size, form.size, _pack_fields(form, fields))


def _pack_fields(form: Format, fields: Fields) -> Rows:
    """Return the block's 32-bit words, with each field's bits where `formats` has them."""
    words = int_rows(-(-form.size // 16) * 4)
    for i in loop(words.count):
        words[i] = 0
    for key, field in form.fields.items():
        rows = fields[key]
        moves = _moves(field.mover.places.reshape(rows.count, -1))
        moves = moves[np.argsort(moves[:, 3], kind="stable")]
        together = math.gcd(4, *np.bincount(moves[:, 3]))  # moves that go to the same word
        steps = table(moves)
        for first in loop(0, moves.size, 5 * together):
            word = words[steps[first + 3]]
            for at in range(0, 5 * together, 5):
                row, low, mask, shift = (steps[first + at + j] for j in (0, 1, 2, 4))
                word |= (rows[row] >> low & mask) << shift
            words[steps[first + 3]] = word
    return words


def _moves(places: Array) -> Array:
    """Return for each run of bits that stays together its row, low bit, mask, word and shift."""
    starts = (np.diff(places, axis=1, prepend=-2) != 1) | (places % 32 == 0)
    rows, lows = np.nonzero(starts)
    widths = np.diff(np.flatnonzero(starts), append=places.size)
    return np.stack([rows, lows, (1 << widths) - 1, *np.divmod(places[starts], 32)], axis=1)


def _row_variances(values: Array) -> Array:
    """Return each row's mean square, added up from left to right as ggml does."""
    variances = np.empty(len(values) + LANES, np.float32)
    for start, batch in _in_whole_lanes(values):
        _fill_variances(batch, variances[start:])
    return variances[: len(values)]


@kernel
def _fill_variances(values: Buffer, out: Buffer) -> None:
    rows, cols = values.shape
    for first in loop(0, rows, LANES):
        squares = Variable(floats(0))
        for start in loop(0, cols, 32):
            x = load_rows(values.row(first) + start, cols, 32)
            for i in loop(32):
                squares += x[i] * x[i]
        out[Run(first)] = squares / to_floats(cols)
