"""The loops that unpack bit fields and multiply codes by scales."""

from typing import Any

import numpy as np

from refold.kernels.jit import inline, kernel
from refold.tensors.cast_kernels import f32_to_bf16_bits, f32_to_f16_bits
from refold.tensors.index import Array

_u32, _u64 = np.uint32, np.uint64
TO_F32, TO_BF16, TO_F16 = range(3)
_SHORT_RUN = 8  # below this many columns to a scale, looking each one up is faster


@kernel
def split_nibbles(packed: Array, first_shift: Any, pairs: Array) -> None:
    first, second = _u32(first_shift & 4), _u32(~first_shift & 4)
    for i in range(len(packed)):
        byte = _u32(packed[i])
        pairs[i] = _u32(byte >> first) & _u32(15) | (_u32(byte >> second) & _u32(15)) << _u32(8)


@kernel
def split_interleaved_nibbles(words: Array, octets: Array) -> None:
    """The low half of a word has the even fields, and the high half the odd ones."""
    for i in range(len(words)):
        octet = _u64(0)
        for k in range(4):
            pair = _u64(words[i]) >> _u64(4 * k)
            octet |= (pair & _u64(15) | pair >> _u64(8) & _u64(0xF00)) << _u64(16 * k)
        octets[i] = octet


@kernel
def split_stream(packed: Array, width: int, fields: Array) -> None:
    """Each row is one little-endian stream of bits."""
    mask = _u64((1 << width) - 1)
    for row in range(len(packed)):
        stream, out = packed[row], fields[row]
        for octet in range(len(out) // 8):  # eight fields fill `width` bytes
            word = _u64(0)
            for k in range(min(width, len(stream) - octet * width)):
                word |= _u64(stream[_u64(octet * width + k)]) << _u64(8 * k)
            for k in range(8):
                out[_u64(octet * 8 + k)] = word >> _u64(k * width) & mask


@inline
def _store(values: Any, factor: Any, out: Any, kind: Any) -> None:
    if kind == TO_BF16:
        for i in range(len(values)):
            out[i] = f32_to_bf16_bits(np.float32(values[i] * factor).view(_u32))
    elif kind == TO_F16:
        for i in range(len(values)):
            out[i] = f32_to_f16_bits(np.float32(values[i] * factor).view(_u32))
    else:
        wide = out.view(np.float32)
        for i in range(len(values)):
            wide[i] = values[i] * factor


@kernel
def scale_codes(
    codes: Array,
    levels: Array,
    scales: Array,
    zeros: Array,
    bands: Array,
    groups: Array,
    runs: Array,
    factor: Any,
    out: Array,
    kind: int,
) -> None:
    """`(levels[code] - zero) * scale * factor`, into 16-bit words.

    `bands` and `groups` give the row and column of each scale, and `runs` bounds the stretches of
    equal groups. With no levels, a code is its own value. Indexes are unsigned, which spares the
    check for negative ones.
    """
    cols = codes.shape[1]
    values = np.empty(cols, np.float32)
    for row in range(len(codes)):
        line, scale, zero = codes[row], scales[bands[row]], zeros[bands[row]]
        if len(levels):
            for i in range(cols):
                values[i] = levels[line[i]]
        else:
            for i in range(cols):
                values[i] = line[i]
        if (len(runs) - 1) * _SHORT_RUN > cols:
            for i in range(cols):
                values[i] = (values[i] - zero[groups[i]]) * scale[groups[i]]
        else:
            for run in range(len(runs) - 1):
                start = runs[run]
                shift, gain = zero[groups[start]], scale[groups[start]]
                for at in range(start, runs[run + 1]):
                    values[at] = (values[at] - shift) * gain
        _store(values, factor, out[row], kind)
