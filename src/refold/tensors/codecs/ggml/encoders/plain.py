"""The types with one scale for a block. Without an importance, it follows from the extremes."""

import math

from refold.kernels.control import loop
from refold.kernels.rows import Rows, each, int_rows, one_row, total
from refold.kernels.values import (
    Value,
    at_most,
    floats,
    from_bits,
    ints,
    to_bits,
    to_floats,
    where,
    with_sign_of,
)
from refold.tensors.codecs.ggml.encoders.offset_search import WEIGHTED_TRIES, fit_with_offset
from refold.tensors.codecs.ggml.encoders.searches import (
    Weighted,
    fit_centred,
)
from refold.tensors.codecs.ggml.encoders.steps import (
    Block,
    Fields,
    bounds,
    extreme,
    half,
    inverse_or_zero,
    largest_size,
    truncate,
)

_BELOW_A_HALF = 0.5 - 2.0**-25
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12)


def without_offset(block: Block, bits: int) -> Fields:
    """Encode Q4_0 or Q5_0."""
    x, middle = block.x, 1 << bits - 1
    if block.row_variance is not None:
        levels = int_rows(32)
        scale = fit_centred(Weighted(x, block.weights(0, 32, block.row_variance)), middle, levels)
    else:
        scale = extreme(x) / -middle
        inverse, top = inverse_or_zero(scale), 2 * middle - 1
        levels = each(32, lambda i: at_most(truncate(x[i] * inverse + (middle + 0.5)), top))
    return {"codes": levels, "scales": half(scale).bits}


def with_offset(block: Block, bits: int) -> Fields:
    """Encode Q4_1 or Q5_1."""
    x, top = block.x, (1 << bits) - 1
    if block.row_variance is not None:
        levels, weights = int_rows(32), block.weights(0, 32, block.row_variance)
        fitted = fit_with_offset(x, weights, 32, top, WEIGHTED_TRIES, levels)
        scale, low = (rows[0] for rows in fitted)
    else:
        low, high = bounds(x)
        scale = (high - low) / top
        inverse = inverse_or_zero(scale)
        levels = each(32, lambda i: at_most(truncate((x[i] - low) * inverse + 0.5), top))
    return {"codes": levels, "scales": half(scale).bits, "offsets": half(low).bits}


def _round_away(x: Rows, scale: Value, zero: int) -> Rows:
    """Return the levels as C's `roundf` gives them, with ties away from zero."""
    inverse = inverse_or_zero(scale)

    def level(i: Value) -> Value:
        position = x[i] * inverse
        return truncate(position + with_sign_of(_BELOW_A_HALF, position)) + zero

    return each(x.count, level)


def q8_0(block: Block) -> Fields:
    scale = largest_size(block.x) / 127
    return {"codes": _round_away(block.x, scale, zero=0), "scales": half(scale).bits}


def q1_0(block: Block) -> Fields:
    x = block.x
    scale = total(x.count, lambda i: abs(x[i])) / x.count
    return {"codes": each(x.count, lambda i: where(x[i] >= 0, 1, 0)), "scales": half(scale).bits}


def _e2m1_code(value: Value, half_scale: Value) -> Value:
    """Return the nearest code. Unlike the specification, ggml rounds ties down and has no -0."""
    code, least = ints(0), abs(value)
    for candidate in range(1, 8):
        error = abs(_DOUBLED_E2M1[candidate] * half_scale - abs(value))
        code, least = where(error < least, candidate, code), at_most(least, error)
    return where((value < 0) & (code > 0), code | 8, code)


def _floor_of_log2(size: Value) -> Value:
    """Return C's `floorf(log2f(size))`. Just below a power of two, the logarithm rounds up."""
    subnormal = size < 2.0**-126
    word = to_bits(where(subnormal, size * 2.0**24, size))
    above = (word >> 23) - where(subnormal, 126 + 24, 126)  # the next power of two
    shortfall = 1 - from_bits(word & 0x7FFFFF | to_bits(floats(0.5)))
    rounds_up = to_floats(above) - shortfall * math.log2(math.e) == to_floats(above)
    return where(rounds_up, above, above - 1)


def mxfp4(block: Block) -> Fields:
    most = largest_size(block.x)
    exponent = where(most > 0, _floor_of_log2(most) - 2 + 127 & 0xFF, 0)
    half_scale = from_bits(where(exponent < 2, exponent + 1 << 21, exponent - 1 << 23))
    codes = each(32, lambda i: _e2m1_code(block.x[i], half_scale))
    return {"codes": codes, "scales": one_row(exponent)}


def tq1_0(block: Block) -> Fields:
    """Encode TQ1_0, whose bytes are fractions in base 3, rounded up, of trits a run apart."""
    scale = largest_size(block.x)
    trits, codes = _round_away(block.x, scale, zero=1), int_rows(52)
    for start, run, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4)):
        for i in loop(run):
            number = ints(0)
            for digit in range(digits):
                number += trits[5 * start + digit * run + i] * 3 ** (4 - digit)
            codes[start + i] = (number * 256 + 242) // 243
    return {"codes": codes, "scales": half(scale).bits}


def tq2_0(block: Block) -> Fields:
    scale = largest_size(block.x)
    return {"codes": _round_away(block.x, scale, zero=1), "scales": half(scale).bits}
