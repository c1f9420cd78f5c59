"""The types whose scale follows from a block's extremes, with no search."""

from refold.codecs.ggml.encoders.lanes import (
    LANES,
    Floats,
    Ints,
    Rows,
    fabs,
    float_rows,
    floor,
    from_bits,
    int_rows,
    ints,
    lanewise,
    log2,
    round_away,
    where,
)
from refold.codecs.ggml.encoders.steps import (
    at_most,
    bounds,
    extreme,
    inverse_or_zero,
    largest_size,
    load,
    pack,
    put_half,
    store,
    truncated,
)
from refold.jit import kernel
from refold.lazy.index import Array

_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12)


@lanewise
def _small_blocks(values: Array, out: Array, bits: int, has_offset: bool) -> None:
    x, levels, block = float_rows(32), int_rows(32), int_rows(24)
    top, middle = (1 << bits) - 1, 1 << (bits - 1)
    for first in range(0, len(values), LANES):
        load(values, first, x)
        if has_offset:
            low, high = bounds(x, 32)
            scale = (high - low) / top
            inverse = inverse_or_zero(scale)
            for i in range(32):
                levels[i] = at_most(truncated((x[i] - low) * inverse + 0.5), top)
            put_half(block + 2, low)
        else:
            scale = extreme(x, 32) / -middle
            inverse = inverse_or_zero(scale)
            for i in range(32):
                levels[i] = at_most(truncated(x[i] * inverse + (middle + 0.5)), top)
        put_half(block, scale)
        codes = block + (4 if has_offset else 2)
        if bits == 5:
            pack(codes, levels, 32, 1, 1, 4)
        pack(codes + 4 * (bits - 4), levels, 32, 4, 16, 0)
        store(out, first, block)


@kernel
def q4_0(values: Array, out: Array) -> None:
    _small_blocks(values, out, 4, False)


@kernel
def q4_1(values: Array, out: Array) -> None:
    _small_blocks(values, out, 4, True)


@kernel
def q5_0(values: Array, out: Array) -> None:
    _small_blocks(values, out, 5, False)


@kernel
def q5_1(values: Array, out: Array) -> None:
    _small_blocks(values, out, 5, True)


@kernel
def q8_0(values: Array, out: Array) -> None:
    x, block = float_rows(32), int_rows(34)
    for first in range(0, len(values), LANES):
        load(values, first, x)
        scale = largest_size(x, 32) / 127
        inverse = inverse_or_zero(scale)
        put_half(block, scale)
        for i in range(32):
            block[2 + i] = truncated(round_away(x[i] * inverse)) & 0xFF
        store(out, first, block)


@lanewise
def _e2m1_code(value: Floats, half_scale: Floats) -> Ints:
    """Unlike the MX specification, ggml rounds ties toward zero and never writes -0."""
    code, least = ints(0), fabs(value)
    for candidate in range(1, 8):
        error = fabs(_DOUBLED_E2M1[candidate] * half_scale - fabs(value))
        code, least = where(error < least, candidate, code), at_most(least, error)
    return where((value < 0) & (code > 0), code | 8, code)


@kernel
def mxfp4(values: Array, out: Array) -> None:
    x, codes, block = float_rows(32), int_rows(32), int_rows(17)
    for first in range(0, len(values), LANES):
        load(values, first, x)
        # Not the exponent bits: just below a power of two, the logarithm rounds up to it.
        exponent = truncated(floor(log2(largest_size(x, 32))) - 2 + 127) & 0xFF
        half_scale = from_bits(where(exponent < 2, exponent + 1 << 21, exponent - 1 << 23))
        for i in range(32):
            codes[i] = _e2m1_code(x[i], half_scale)
        block[0] = exponent
        pack(block + 1, codes, 32, 4, 16, 0)
        store(out, first, block)


@lanewise
def _choose_trits(x: Rows, trits: Rows) -> Floats:
    scale = largest_size(x, 256)
    inverse = inverse_or_zero(scale)
    for i in range(256):
        trits[i] = truncated(round_away(x[i] * inverse)) + 1
    return scale


@lanewise
def _pack_trits(block: Rows, trits: Rows, digits: int, size: int) -> None:
    """Each of `size` bytes is a fraction in base 3, rounded up, of trits that lie `size` apart."""
    for i in range(size):
        number = ints(0)
        for digit in range(5):
            number = number * 3 + (trits[digit * size + i] if digit < digits else ints(0))
        block[i] = (number * 256 + 242) // 243


@kernel
def tq1_0(values: Array, out: Array) -> None:
    x, trits, block = float_rows(256), int_rows(256), int_rows(54)
    for first in range(0, len(values), LANES):
        load(values, first, x)
        put_half(block + 52, _choose_trits(x, trits))
        _pack_trits(block, trits, 5, 32)
        _pack_trits(block + 32, trits + 160, 5, 16)
        _pack_trits(block + 48, trits + 240, 4, 4)
        store(out, first, block)


@kernel
def tq2_0(values: Array, out: Array) -> None:
    x, trits, block = float_rows(256), int_rows(256), int_rows(66)
    for first in range(0, len(values), LANES):
        load(values, first, x)
        put_half(block + 64, _choose_trits(x, trits))
        pack(block, trits, 256, 2, 32, 0)
        store(out, first, block)
