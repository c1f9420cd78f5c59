"""The K types whose levels lie around zero, with a signed scale for each 16: Q3_K and Q6_K."""

from refold.codecs.ggml.encoders.lanes import (
    LANES,
    Floats,
    Ints,
    Rows,
    any_lane,
    fabs,
    float_rows,
    floats,
    int_rows,
    lanewise,
    to_floats,
    to_ints,
    where,
)
from refold.codecs.ggml.encoders.steps import (
    at_least,
    at_most,
    extreme,
    load,
    nearest,
    nearest_within,
    pack,
    put_half,
    store,
)
from refold.jit import kernel
from refold.lazy.index import Array

_NEGLIGIBLE = 1e-15


@lanewise
def _signed_level(value: Floats, middle: int) -> Floats:
    return to_floats(nearest_within(value, -middle, middle - 1))


@lanewise
def _sums(
    x: Rows, squares: Rows, cubes: Rows, inverse: Floats, middle: int
) -> tuple[Floats, Floats]:
    """Their ratio is the scale of least error, where each value weighs as much as its square."""
    sum_lx = sum_ll = floats(0)
    for i in range(16):
        level = _signed_level(inverse * x[i], middle)
        sum_lx += cubes[i] * level
        sum_ll += squares[i] * level * level
    return sum_lx, sum_ll


@lanewise
def _fill_powers(x: Rows, squares: Rows, cubes: Rows) -> None:
    for i in range(16):
        squares[i] = x[i] * x[i]
        cubes[i] = squares[i] * x[i]


@lanewise
def _fit_by_scales(x: Rows, levels: Rows) -> Floats:
    """The best of 19 scales that put the extreme value near level -32."""
    squares, cubes = float_rows(16), float_rows(16)
    _fill_powers(x, squares, cubes)
    most = extreme(x, 16)
    inverse = -32 / most
    sum_lx, sum_ll = _sums(x, squares, cubes, inverse, 32)
    scale = where(sum_ll != 0, sum_lx / sum_ll, 0)
    best = scale * sum_lx
    for step in range(-9, 10):
        if step:
            new_inverse = (-32 - 0.1 * floats(step)) / most
            sum_lx, sum_ll = _sums(x, squares, cubes, new_inverse, 32)
            better = (sum_ll > 0) & (sum_lx * sum_lx > best * sum_ll)
            inverse, scale = (
                where(better, new_inverse, inverse),
                where(better, sum_lx / sum_ll, scale),
            )
            best = where(better, scale * sum_lx, best)
    empty = fabs(most) < _NEGLIGIBLE
    for i in range(16):
        levels[i] = where(empty, 0, nearest_within(inverse * x[i], -32, 31) + 32)
    return where(empty, 0, scale)


@lanewise
def _fit_by_levels(x: Rows, levels: Rows) -> Floats:
    """The scale after up to five rounds of moving one level at a time, where that helps."""
    squares, cubes, signed = float_rows(16), float_rows(16), float_rows(16)
    _fill_powers(x, squares, cubes)
    most = extreme(x, 16)
    inverse = -4 / most
    sum_lx, sum_ll = _sums(x, squares, cubes, inverse, 4)
    for i in range(16):
        signed[i] = _signed_level(inverse * x[i], 4)
    for _ in range(5):
        changed = False
        for i in range(16):
            old = signed[i]
            other_lx, other_ll = sum_lx - cubes[i] * old, sum_ll - squares[i] * old * old
            new = _signed_level(x[i] * other_ll / other_lx, 4)
            lx, ll = other_lx + cubes[i] * new, other_ll + squares[i] * new * new
            better = (other_lx > 0) & (new != old) & (ll > 0)
            better &= lx * lx * sum_ll > sum_lx * sum_lx * ll
            if any_lane(better):
                signed[i] = where(better, new, old)
                sum_lx, sum_ll = where(better, lx, sum_lx), where(better, ll, sum_ll)
                changed = True
        if not changed:  # a lane that stopped earlier stays as it is in later rounds
            break
    empty = fabs(most) < _NEGLIGIBLE
    for i in range(16):
        levels[i] = where(empty, 0, to_ints(signed[i]) + 4)
    return where(empty, 0, where(sum_ll > 0, sum_lx / sum_ll, 0))


@lanewise
def _choose_again(x: Rows, levels: Rows, middle: int, scale: Floats) -> None:
    """The levels for the scale as it is stored. A scale of 0 leaves them alone."""
    for i in range(16):
        level = nearest_within(x[i] / scale, -middle, middle - 1) + middle
        levels[i] = where(scale != 0, level, levels[i])


@lanewise
def _as_signed_byte(number: Ints) -> Ints:
    return (number + 128 & 0xFF) - 128


@kernel
def q3_k(values: Array, out: Array) -> None:
    x, levels, block = float_rows(256), int_rows(256), int_rows(110)
    scales, codes = float_rows(16), int_rows(16)
    for first in range(0, len(values), LANES):
        load(values, first, x)
        for j in range(16):
            scales[j] = _fit_by_levels(x + 16 * j, levels + 16 * j)
        most = extreme(scales, 16)
        inverse = -32 / most
        step = put_half(block + 108, where(most != 0, 1 / inverse, 0))
        for j in range(16):
            code = at_most(at_least(_as_signed_byte(nearest(inverse * scales[j])), -32), 31)
            codes[j] = where(most != 0, code + 32, 0)
            _choose_again(x + 16 * j, levels + 16 * j, 4, step * to_floats(codes[j] - 32))
        pack(block, levels, 256, 1, 32, 2)
        pack(block + 32, levels, 256, 2, 32, 0)
        pack(block + 96, codes, 16, 4, 8, 0)
        pack(block + 104, codes, 16, 2, 4, 4)
        store(out, first, block)


@kernel
def q6_k(values: Array, out: Array) -> None:
    x, levels, block, scales = float_rows(256), int_rows(256), int_rows(210), float_rows(16)
    for first in range(0, len(values), LANES):
        load(values, first, x)
        for j in range(16):
            scales[j] = _fit_by_scales(x + 16 * j, levels + 16 * j)
        most = extreme(scales, 16)
        inverse = -128 / most
        step = put_half(block + 208, 1 / inverse)
        for j in range(16):
            code = _as_signed_byte(at_most(nearest(inverse * scales[j]), 127))
            block[192 + j] = code & 0xFF
            _choose_again(x + 16 * j, levels + 16 * j, 32, step * to_floats(code))
        pack(block, levels, 256, 4, 64, 0)
        pack(block + 128, levels, 256, 2, 32, 4)
        for i in range(210):
            block[i] = where(fabs(most) < _NEGLIGIBLE, 0, block[i])
        store(out, first, block)
