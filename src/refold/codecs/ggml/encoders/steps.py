"""Steps that the encoders share. Each has C's result for every input, overflow included."""

from typing import Any

from refold.codecs.ggml.encoders.lanes import (
    LANES,
    Floats,
    Ints,
    Rows,
    fabs,
    floats,
    from_bits,
    ints,
    lanewise,
    load_four,
    prefetch,
    store_word,
    to_bits,
    to_ints,
    where,
)
from refold.lazy.index import Array


@lanewise
def load(values: Array, first: int, x: Rows) -> None:
    """The blocks from `first` on, one in each lane."""
    for i in range(0, values.shape[1], 4):
        load_four(values, first, i, x + i)
        # Processors do not foresee reads that go down columns, so ask for the next blocks in order.
        ahead = (first + LANES) * values.shape[1] + i * LANES
        for line in range(0, 4 * LANES, 16):
            prefetch(values, ahead + line)


@lanewise
def store(out: Array, first: int, block: Rows) -> None:
    """`block` has a row for each byte."""
    for start in range(0, out.shape[1], 4):
        i = start if start + 4 < out.shape[1] else out.shape[1] - 4
        word = block[i] | block[i + 1] << 8 | block[i + 2] << 16 | block[i + 3] << 24
        store_word(out, first, i, word)


@lanewise
def pack(block: Rows, levels: Rows, count: int, width: int, stride: int, shift: int) -> None:
    """`width` bits of each level from bit `shift` up. A byte takes levels `stride` apart."""
    fields = 8 // width
    for group in range(count // (fields * stride)):
        for i in range(stride):
            byte = ints(0)
            for field in range(fields):
                level = levels[(group * fields + field) * stride + i]
                byte |= (level >> shift & (1 << width) - 1) << field * width
            block[group * stride + i] = byte


@lanewise
def put_half(block: Rows, value: Floats) -> Floats:
    """Write `value` as a float16, and return what that holds."""
    size, sign = fabs(value), to_bits(value) & 0x80000000
    # Adding a number 2**13 times as large rounds off the bits that a float16 lacks.
    large = from_bits(to_bits(at_least(size, 2.0**-14)) & 0x7F800000) * 2.0**13
    rounded = size + large - large
    normal = (to_bits(rounded) >> 13) - ((127 - 15) << 10)
    finite = where(rounded < 2.0**-14, to_ints(rounded * 2.0**24), normal)
    word = where(size < 65520, finite, 0x7C00) | sign >> 16
    block[0], block[1] = word & 0xFF, word >> 8
    return from_bits(where(size < 65520, to_bits(rounded), 0x7F800000) | sign)


@lanewise
def at_least(value: Any, bound: Any) -> Any:
    return where(bound > value, bound, value)


@lanewise
def at_most(value: Any, bound: Any) -> Any:
    return where(bound < value, bound, value)


@lanewise
def nearest(value: Floats) -> Ints:
    """ggml's rounding: ties to even, and for values beyond 2**22 whatever the bits give."""
    return (to_bits(value + 1.5 * 2**23) & 0x7FFFFF) - 0x400000


@lanewise
def nearest_within(value: Floats, low: int, high: int) -> Ints:
    return at_most(at_least(nearest(value), low), high)


@lanewise
def truncated(value: Floats) -> Ints:
    """C's cast to a byte on x86, where an infinity or a NaN gives 0."""
    return where(fabs(value) < 2.0**31, to_ints(value), 0)


@lanewise
def inverse_or_zero(value: Floats) -> Floats:
    return where(value != 0, 1 / value, 0)


@lanewise
def largest(x: Rows, count: int) -> Floats:
    """The greatest value, or 0 if none is positive."""
    most = floats(0)
    for i in range(count):
        most = at_least(most, x[i])
    return most


@lanewise
def largest_size(x: Rows, count: int) -> Floats:
    most = floats(0)
    for i in range(count):
        most = at_least(most, fabs(x[i]))
    return most


@lanewise
def extreme(x: Rows, count: int) -> Floats:
    """The first of the values that lie farthest from 0."""
    found = floats(0)
    for i in range(count):
        found = where(fabs(x[i]) > fabs(found), x[i], found)
    return found


@lanewise
def bounds(x: Rows, count: int) -> tuple[Floats, Floats]:
    low = high = x[0]
    for i in range(1, count):
        low, high = at_most(low, x[i]), at_least(high, x[i])
    return low, high
