"""The K types in which each sub-block has a scale and an offset: Q2_K, Q4_K and Q5_K."""

from refold.codecs.ggml.encoders.lanes import (
    LANES,
    Floats,
    Rows,
    fabs,
    float_rows,
    floats,
    int_rows,
    lanewise,
    sqrt,
    to_floats,
    where,
)
from refold.codecs.ggml.encoders.steps import (
    at_most,
    bounds,
    largest,
    load,
    nearest,
    nearest_within,
    pack,
    put_half,
    store,
)
from refold.jit import kernel
from refold.lazy.index import Array


@lanewise
def _spread(x: Rows, tried: Rows, count: int, top: int, inverse: Floats, low: Floats) -> None:
    for i in range(count):
        tried[i] = to_floats(nearest_within(inverse * (x[i] - low), 0, top))


@lanewise
def _error(
    x: Rows, weights: Rows, tried: Rows, count: int, scale: Floats, low: Floats, squared: bool
) -> Floats:
    total = floats(0)
    for i in range(count):
        miss = scale * tried[i] + low - x[i]
        total += weights[i] * (miss * miss if squared else fabs(miss))
    return total


@lanewise
def _fit(
    x: Rows,
    weights: Rows,
    levels: Rows,
    count: int,
    top: int,
    start: float,
    tries: int,
    squared: bool,
) -> tuple[Floats, Floats]:
    """The scale and lowest value of a sub-block, and its levels from 0 to `top`.

    Each try spreads the values over slightly more levels than the last, from `top + start` on,
    and fits a line to the result by weighted least squares.
    """
    tried = float_rows(32)
    low, high = bounds(x, count)
    low = at_most(low, 0)
    sum_w = sum_x = floats(0)
    inverse, origin = top / (high - low), low  # what gave the best levels so far
    for i in range(count):
        sum_w += weights[i]
        sum_x += weights[i] * x[i]
    _spread(x, tried, count, top, inverse, low)
    scale = 1 / inverse
    least = _error(x, weights, tried, count, scale, low, squared)
    for step in range(tries):
        new_inverse = (start + 0.1 * floats(step) + top) / (high - low)
        _spread(x, tried, count, top, new_inverse, low)
        sum_l = sum_ll = sum_lx = floats(0)
        for i in range(count):  # joined with the loop of `_spread`, it would run out of registers
            weighted = weights[i] * tried[i]
            sum_l += weighted
            sum_ll += weighted * tried[i]
            sum_lx += weighted * x[i]
        determinant = sum_w * sum_ll - sum_l * sum_l
        new_scale = (sum_w * sum_lx - sum_x * sum_l) / determinant
        new_low = (sum_ll * sum_x - sum_l * sum_lx) / determinant
        new_scale, new_low = where(new_low > 0, sum_lx / sum_ll, new_scale), at_most(new_low, 0)
        error = _error(x, weights, tried, count, new_scale, new_low, squared)
        better = (determinant > 0) & (error < least)
        inverse, origin = where(better, new_inverse, inverse), where(better, low, origin)
        scale, low = where(better, new_scale, scale), where(better, new_low, low)
        least = where(better, error, least)
    for i in range(count):
        levels[i] = nearest_within(inverse * (x[i] - origin), 0, top)
    return scale, low


@lanewise
def _round_to_steps(numbers: Rows, codes: Rows, count: int, top: int, half: Rows) -> Floats:
    """Scales or offsets as multiples of one step, which goes to `half` as a float16."""
    most = largest(numbers, count)
    inverse = where(most > 0, top / most, 0)
    for j in range(count):
        codes[j] = nearest(inverse * numbers[j]) & 0xFF
    return put_half(half, most / top)


@lanewise
def _choose_again(
    x: Rows, levels: Rows, count: int, top: int, scale: Floats, offset: Floats
) -> None:
    """The levels for the scale and offset as they are stored. A scale of 0 leaves them alone."""
    for i in range(count):
        levels[i] = where(scale != 0, nearest_within((x[i] + offset) / scale, 0, top), levels[i])


@kernel
def q2_k(values: Array, out: Array) -> None:
    x, weights, levels, block = float_rows(256), float_rows(16), int_rows(256), int_rows(84)
    scales, offsets = float_rows(16), float_rows(16)
    scale_codes, offset_codes = int_rows(16), int_rows(16)
    for first in range(0, len(values), LANES):
        load(values, first, x)
        for j in range(16):
            for i in range(16):
                weights[i] = fabs(x[16 * j + i])
            scale, low = _fit(x + 16 * j, weights, levels + 16 * j, 16, 3, -0.5, 16, False)
            scales[j], offsets[j] = scale, 0 - low
        scale_step = _round_to_steps(scales, scale_codes, 16, 15, block + 80)
        offset_step = _round_to_steps(offsets, offset_codes, 16, 15, block + 82)
        for j in range(16):
            block[j] = (scale_codes[j] | offset_codes[j] << 4) & 0xFF
            scale = scale_step * to_floats(block[j] & 15)
            offset = offset_step * to_floats(block[j] >> 4)
            _choose_again(x + 16 * j, levels + 16 * j, 16, 3, scale, offset)
        pack(block + 16, levels, 256, 2, 32, 0)
        store(out, first, block)


@lanewise
def _eight_sub_blocks(values: Array, out: Array, bits: int, start: float, tries: int) -> None:
    x, weights, levels, block = float_rows(256), float_rows(32), int_rows(256), int_rows(176)
    scales, offsets = float_rows(8), float_rows(8)
    scale_codes, offset_codes = int_rows(8), int_rows(8)
    top = (1 << bits) - 1
    for first in range(0, len(values), LANES):
        load(values, first, x)
        for j in range(8):
            part, squares = x + 32 * j, floats(0)
            for i in range(32):
                squares += part[i] * part[i]
            typical = sqrt(squares / 32)
            for i in range(32):
                weights[i] = typical + fabs(part[i])
            scale, low = _fit(part, weights, levels + 32 * j, 32, top, start, tries, True)
            scales[j], offsets[j] = scale, 0 - low
        scale_step = _round_to_steps(scales, scale_codes, 8, 63, block)
        offset_step = _round_to_steps(offsets, offset_codes, 8, 63, block + 2)
        for j in range(8):
            scale_codes[j], offset_codes[j] = (
                at_most(scale_codes[j], 63),
                at_most(offset_codes[j], 63),
            )
            scale = scale_step * to_floats(scale_codes[j])
            offset = offset_step * to_floats(offset_codes[j])
            _choose_again(x + 32 * j, levels + 32 * j, 32, top, scale, offset)
        for j in range(4):  # the last four codes of each kind fill the gaps of the first four
            block[4 + j] = scale_codes[j] | scale_codes[4 + j] >> 4 << 6
            block[8 + j] = offset_codes[j] | offset_codes[4 + j] >> 4 << 6
            block[12 + j] = scale_codes[4 + j] & 15 | (offset_codes[4 + j] & 15) << 4
        if bits == 5:
            pack(block + 16, levels, 256, 1, 32, 4)
        pack(block + 16 + 32 * (bits - 4), levels, 256, 4, 32, 0)
        store(out, first, block)


@kernel
def q4_k(values: Array, out: Array) -> None:
    _eight_sub_blocks(values, out, 4, -1.0, 21)


@kernel
def q5_k(values: Array, out: Array) -> None:
    _eight_sub_blocks(values, out, 5, -0.5, 16)
