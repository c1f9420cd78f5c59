"""The K types, whose sub-blocks have scales that are themselves quantized."""

from refold.kernels.control import loop
from refold.kernels.rows import Rows, each, float_rows, int_rows, total
from refold.kernels.values import Value, Variable, at_least, at_most, floats, sqrt, to_floats, where
from refold.tensors.codecs.ggml.encoders.offset_search import WEIGHTED_TRIES, Tries, fit_with_offset
from refold.tensors.codecs.ggml.encoders.searches import (
    Weighted,
    fit_centred,
    fit_centred_by_moves,
    fit_positive,
)
from refold.tensors.codecs.ggml.encoders.steps import (
    NEGLIGIBLE,
    Block,
    Fields,
    extreme,
    half,
    nearest,
    nearest_within,
    sum_of_squares,
)

_TOGETHER = 128  # values whose sub-blocks are fitted together, within the first cache
# By the bits of a level, for blocks with no importance.
_TRIES = {2: Tries(-0.5, 0.1, 16, squared=False), 4: Tries(-1, 0.1, 21), 5: Tries(-0.5, 0.1, 16)}


def with_offsets(block: Block, bits: int) -> Fields:
    """Encode Q2_K, Q4_K or Q5_K, in which each sub-block has a scale and an offset."""
    size, top_code = (16, 15) if bits == 2 else (32, 63)
    count, top, weighted = 256 // size, (1 << bits) - 1, block.importance is not None
    levels = int_rows(256)
    numbers, shares = float_rows(2 * count), float_rows(count)
    scales, offsets = numbers.part(0, count), numbers.part(1, count)
    variance = block.variance(1 if bits == 2 else 2) if weighted else None
    weights, together = float_rows(_TOGETHER), _TOGETHER // size
    for turn in loop(count // together):
        for k in loop(together):
            j, own = turn * together + k, weights.part(k, size)
            if variance is None:
                _weigh_by_size(block.x.part(j, size), own)
            else:
                found = block.weights(j, size, variance)
                for i in loop(size):
                    own[i] = found[i]
                shares[j] = _sum(own)
        x, own_levels = block.x.part(turn, _TOGETHER), levels.part(turn, _TOGETHER)
        tries = WEIGHTED_TRIES if weighted else _TRIES[bits]
        fitted, lows = fit_with_offset(x, weights, size, top, tries, own_levels)
        for k in loop(together):
            scales[turn * together + k], offsets[turn * together + k] = fitted[k], 0 - lows[k]
    codes, steps = int_rows(2 * count), float_rows(2)
    for k in loop(2):
        own_codes, by_share = codes.part(k, count), shares if weighted else None
        steps[k], found = _as_multiples(numbers.part(k, count), top_code, by_share)
        for j in loop(count):
            own_codes[j] = found[j]
    scale_step, offset_step = half(steps[0]), half(steps[1])
    scale_codes, offset_codes = codes.part(0, count), codes.part(1, count)
    _keep_stored_bits(scale_codes, offset_codes, bits, clamped=bits == 5 or not weighted)
    for j in loop(count):
        scale = scale_step.value * to_floats(scale_codes[j])
        offset = offset_step.value * to_floats(offset_codes[j])
        for i in loop(j * size, (j + 1) * size):
            level = nearest_within((block.x[i] + offset) / scale, 0, top)
            levels[i] = where(scale != 0, level, levels[i])
    return {
        "codes": levels,
        "scales": scale_step.bits,
        "subscales": scale_codes,
        "offsets": offset_step.bits,
        "suboffsets": offset_codes,
    }


def _sum(rows: Rows) -> Value:
    return total(rows.count, lambda i: rows[i])


def _weigh_by_size(x: Rows, weights: Rows) -> None:
    typical = sqrt(sum_of_squares(x) / 32) if x.count == 32 else floats(0)
    for i in loop(x.count):
        weights[i] = typical + abs(x[i])


def _as_multiples(numbers: Rows, top: int, weights: Rows | None) -> tuple[Value, Rows]:
    """Return one step for scales or offsets, and a byte for each, meant to be at most `top`."""
    if weights is not None:
        return fit_positive(Weighted(numbers, weights), top)
    most = Variable(floats(0))
    for j in loop(numbers.count):
        most.set(at_least(most, numbers[j]))
    inverse = where(most > 0, top / most, 0)
    return most / top, each(numbers.count, lambda j: nearest(inverse * numbers[j]) & 0xFF)


def _keep_stored_bits(scale_codes: Rows, offset_codes: Rows, bits: int, clamped: bool) -> None:
    """Leave the codes that ggml reads back, where a byte too large spills into its neighbour."""
    if bits == 2:
        for j in loop(16):
            offset_codes[j] = (offset_codes[j] | scale_codes[j] >> 4) & 15
            scale_codes[j] &= 15
        return
    for codes in (scale_codes, offset_codes):
        for j in loop(4):
            first, second = (at_most(codes[k], 63) if clamped else codes[k] for k in (j, j + 4))
            codes[j], codes[j + 4] = first & 63, second & 63 | first >> 6 << 4


def _choose_again(x: Rows, levels: Rows, middle: int, step: Value, codes: Rows) -> None:
    """Choose the levels for the scales as they are stored. A scale of 0 leaves them alone."""
    for j in loop(16):
        scale = step * to_floats(codes[j])
        for i in loop(16 * j, 16 * j + 16):
            level = nearest_within(x[i] / scale, -middle, middle - 1) + middle
            levels[i] = where(scale != 0, level, levels[i])


def _as_signed_byte(number: Value) -> Value:
    return (number + 128 & 0xFF) - 128


def q3_k(block: Block) -> Fields:
    levels, scales, shares = int_rows(256), float_rows(16), float_rows(16)
    fit = fit_centred_by_moves if block.importance is None else fit_centred
    variance = block.variance(2)
    for j in loop(16):
        weights = block.weights(j, 16, variance)
        shares[j] = _sum(weights)
        scales[j] = fit(Weighted(block.x.part(j, 16), weights), 4, levels.part(j, 16))
    if block.importance is None:
        most = extreme(scales)
        inverse = -32 / most
        step = half(where(most != 0, 1 / inverse, 0))
        signed = each(16, lambda j: _as_signed_byte(nearest(inverse * scales[j])))
        codes = each(16, lambda j: where(most != 0, at_most(at_least(signed[j], -32), 31) + 32, 0))
    else:
        codes = int_rows(16)
        step = half(fit_centred(Weighted(scales, shares), 32, codes, finite=False))
    _choose_again(block.x, levels, 4, step.value, each(16, lambda j: codes[j] - 32))
    return {"codes": levels, "scales": step.bits, "subscales": codes}


def q6_k(block: Block) -> Fields:
    levels, scales = int_rows(256), float_rows(16)
    for j in loop(16):
        if block.importance is None:
            weights = block.weights(j, 16, floats(0))
        else:  # alone among the types, with no regard to a value's size
            weights = block.importance.part(j, 16)
        scales[j] = fit_centred(Weighted(block.x.part(j, 16), weights), 32, levels.part(j, 16))
    most = extreme(scales)
    inverse, empty = -128 / most, abs(most) < NEGLIGIBLE
    step = half(where(empty, 0, 1 / inverse))
    codes = each(16, lambda j: _as_signed_byte(at_most(nearest(inverse * scales[j]), 127)))
    _choose_again(block.x, levels, 32, step.value, codes)
    for rows in (levels, codes):
        for i in loop(rows.count):
            rows[i] = where(empty, 0, rows[i])
    return {"codes": levels, "scales": step.bits, "subscales": codes}
