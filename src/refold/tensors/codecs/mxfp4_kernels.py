"""The loops of MXFP4.

Scale 255 means 2**128 here, as it does in transformers and ggml; the specification says NaN.
"""

import numpy as np

from refold.kernels.compiler import kernel
from refold.kernels.control import Run, loop, runs
from refold.kernels.lanes import interleave, shuffle
from refold.kernels.memory import Buffer
from refold.kernels.small_floats import to_e2m1
from refold.kernels.trace import INT
from refold.kernels.values import LANES, Value, from_bits, ints, to_bits, to_floats, where
from refold.tensors.arrays import bits, transpose
from refold.tensors.index import Array

# Half of each scale, since 2**128 is no float32. The codes' values are doubled to match.
_HALF_SCALES = (2.0 ** (np.arange(256) - 128)).astype(np.float32)


@kernel
def fill_codes(values: Buffer, scales: Buffer, codes: Buffer) -> None:
    """Round blocks of 32 values to their scales. Ties go to even, as the specification asks."""
    for block in loop(scales.size):
        inverse = from_bits(ints(254 - scales[block]) << 23)
        halves = (values[Run((2 * block + half) * LANES)] for half in (0, 1))
        low, high = (to_e2m1(x * inverse, negative=to_bits(x) < 0) for x in halves)
        even, odd = (shuffle(low, high, range(side, 2 * LANES, 2)) for side in (0, 1))
        codes[Run(block * LANES)] = even | odd << 4


def decode_into(codes: Array, scales: Array, out: Array) -> None:
    """Fill `out` with the values, exact in float32 or bfloat16. All three are contiguous."""
    assert out.size == 2 * codes.nbytes == 2 * LANES * scales.nbytes
    _decode(codes.ravel(), scales.ravel(), _HALF_SCALES, bits(out))


@kernel
def _decode(codes: Buffer, scales: Buffer, halves: Buffer, words: Buffer) -> None:
    for block in loop(scales.size):
        half, pairs = halves[scales[block]], codes[Run(block * LANES)]
        first, second = (to_bits(_decode_doubled(code) * half) for code in (pairs, pairs >> 4))
        if words.dtype.itemsize == 2:
            words.raw.of(INT, LANES)[block] = first >> 16 | second
        else:
            words.raw.of(INT, 2 * LANES)[block] = interleave(first, second)


def decode_columns_into(codes: Array, scales: Array, first: int, out: Array) -> None:
    """Fill each row of `out`, which may lie apart, with a column from `first` on."""
    assert out.shape[1] == len(codes) == len(scales) and out.strides[1] == out.itemsize
    assert first + len(out) <= 2 * codes.shape[1] == 2 * LANES * scales.shape[1]
    octets = np.ascontiguousarray(transpose(codes.view(np.uint32)))
    halves = _HALF_SCALES.take(scales.T.copy())
    _decode_columns(octets, halves, first, len(out), bits(out[0]), out.strides[0] // out.itemsize)


@kernel
def _decode_columns(
    octets: Buffer, halves: Buffer, first: Value, count: Value, words: Buffer, pitch: Value
) -> None:
    """Fill `count` rows, of which `words` is the first."""
    for col in loop(first, first + count):
        codes, own, out = octets.row(col // 8), halves.row(col // 32), words + (col - first) * pitch
        for run in runs(words.size):
            value = _decode_doubled(codes[run] >> col % 8 * 4) * own[run]
            out[run] = to_bits(value) >> 32 - 8 * words.dtype.itemsize


def _decode_doubled(code: Value) -> Value:
    """Return twice the value of the E2M1 code in the low four bits."""
    size = code & 7
    magnitude = where(size < 2, to_bits(to_floats(size)), (size << 22) + (127 << 23))
    return from_bits(magnitude | (code & 8) << 28)
