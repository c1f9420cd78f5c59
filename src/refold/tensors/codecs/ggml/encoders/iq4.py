"""IQ4_NL and IQ4_XS, whose 16 levels lie closer together near zero."""

from collections.abc import Sequence
from itertools import pairwise

from refold.kernels.control import loop
from refold.kernels.lanes import look_up
from refold.kernels.rows import Rows, each, float_rows, int_rows
from refold.kernels.trace import processor
from refold.kernels.values import Value, Variable, at_least, floats, to_floats, to_ints, where
from refold.tensors.codecs.ggml.encoders.searches import BestFit, Sums
from refold.tensors.codecs.ggml.encoders.steps import (
    NEGLIGIBLE,
    Block,
    Fields,
    extreme,
    half,
    inverse_or_zero,
    nearest_within,
    sum_of_squares,
)
from refold.tensors.codecs.ggml.formats import codebook_entries


def _levels() -> list[float]:
    return [float(level) for level in codebook_entries("IQ4_NL").ravel()]


def _of_nearest_level(value: Value, results: Sequence[float]) -> Value:
    """Return the one of 16 results that goes with the nearest level. A tie or a NaN goes up."""
    borders = [(low + high) / 2 for low, high in pairwise(_levels())]
    if not processor().permute_width:
        found = floats(results[15])
        for k in reversed(range(15)):
            found = where(value < borders[k], results[k], found)
        return found
    # This line cuts the values into 15 stretches, of which stretch k holds border k and no other.
    position = value * (1 / 14.5) + 7.88
    stretch = to_ints(at_least(where(position < 14, position, 14), 0))
    is_below = value < look_up([*borders, 0], stretch)
    return look_up(results, where(is_below, stretch, stretch + 1))


def _fit(x: Rows, weights: Rows) -> Value:
    """Return the best of 16 scales. One puts the extreme at the top, the rest at the bottom."""
    levels, most = _levels(), extreme(x)

    def sums_for(inverse: Value) -> Sums:
        lx, ll = Variable(floats(0)), Variable(floats(0))
        for i in loop(32):
            level = _of_nearest_level(inverse * x[i], levels)
            weighted = weights[i] * level
            lx += weighted * x[i]
            ll += weighted * level
        return Sums(lx, ll)

    first = sums_for(1 / (-most / levels[0]))
    scale = where(first.ll > 0, first.scale, 0)
    best = BestFit(scale, scale * first.lx)
    for step in loop(-7, 8):
        best.offer(sums_for(floats(to_floats(step) + levels[0]) / most))
    return where(abs(most) < NEGLIGIBLE, 0, best.scale)


def _choose_codes(x: Rows, scale: Value, codes: Rows) -> None:
    inverse = inverse_or_zero(scale)
    for i in loop(32):
        codes[i] = to_ints(_of_nearest_level(inverse * x[i], range(16)))


def _variance(x: Rows) -> Value:
    return sum_of_squares(x) * (2 / x.count)


def iq4_nl(block: Block) -> Fields:
    scale, codes = _fit(block.x, block.weights(0, 32, _variance(block.x))), int_rows(32)
    _choose_codes(block.x, scale, codes)
    return {"codes": codes, "scales": half(scale).bits}


def iq4_xs(block: Block) -> Fields:
    scales, codes, variance = float_rows(8), int_rows(256), _variance(block.x)
    for j in loop(8):
        scales[j] = _fit(block.x.part(j, 32), block.weights(j, 32, variance))
    step = -extreme(scales) / 32
    inverse = inverse_or_zero(step)
    multiples = each(8, lambda j: nearest_within(inverse * scales[j], -32, 31))
    for j in loop(8):
        _choose_codes(block.x.part(j, 32), step * to_floats(multiples[j]), codes.part(j, 32))
    subscales = each(8, lambda j: multiples[j] + 32)
    return {"codes": codes, "scales": half(step).bits, "subscales": subscales}
