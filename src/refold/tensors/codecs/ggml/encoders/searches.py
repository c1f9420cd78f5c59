"""Searches for the scale that gives evenly spaced levels the least weighted squared error."""

from collections.abc import Callable
from typing import NamedTuple

from refold.kernels.control import loop, when
from refold.kernels.lanes import any_lane
from refold.kernels.rows import Rows, each, total
from refold.kernels.values import (
    Value,
    Variable,
    at_least,
    at_most,
    floats,
    rint_small,
    to_floats,
    to_ints,
    where,
)
from refold.tensors.codecs.ggml.encoders.steps import (
    NEGLIGIBLE,
    extreme,
    largest,
    nearest,
    nearest_float,
    nearest_within,
)


class Sums(NamedTuple):
    """Weighted sums of level times value, and of level squared. Their ratio is the best scale."""

    lx: Value
    ll: Value

    @property
    def scale(self) -> Value:
        return self.lx / self.ll


class BestFit:
    """The scale that has removed the most error so far, and how much that is."""

    def __init__(self, scale: Value, gain: Value) -> None:
        self.scale, self._gain = Variable(scale), Variable(gain)

    def offer(self, sums: Sums) -> Value:
        """Keep this fit in the lanes where it is better, and return those."""
        better = (sums.ll > 0) & (sums.lx * sums.lx > self._gain * sums.ll)
        scale = sums.scale
        self.scale.set(scale, only=better)
        self._gain.set(scale * sums.lx, only=better)
        return better


class Weighted:
    """A sub-block's values and weights."""

    def __init__(self, x: Rows, weights: Rows) -> None:
        self.x, self.weights, self.count = x, weights, x.count
        self.products = each(x.count, lambda i: weights[i] * x[i])

    def sums(self, level_of: Callable[[Value], Value]) -> Sums:
        lx, ll = Variable(floats(0)), Variable(floats(0))
        for i in loop(self.count):
            level = level_of(i)
            lx += self.products[i] * level
            ll += self.weights[i] * level * level
        return Sums(lx, ll)

    def without(self, i: Value, level: Value, sums: Sums) -> Sums:
        return Sums(sums.lx - self.products[i] * level, sums.ll - self.weights[i] * level * level)

    def along_with(self, i: Value, level: Value, sums: Sums) -> Sums:
        return Sums(sums.lx + self.products[i] * level, sums.ll + self.weights[i] * level * level)


def fit_centred(part: Weighted, middle: int, levels: Rows, *, finite: bool = True) -> Value:
    """Return the best of 19 scales that put the extreme value near `-middle`, the first level."""
    x, most = part.x, extreme(part.x)

    def sums_for(inverse: Value, last_step: int) -> Sums:
        """Return the sums, clamping levels only where tries up to `last_step` need it."""

        def level_of(i: Value) -> Value:
            position = inverse * x[i]
            if not finite:
                return nearest_float(position, -middle, middle - 1)
            position = at_most(position, middle - 1) if last_step >= -5 else position
            return rint_small(at_least(position, -middle) if last_step >= 5 else position)

        return part.sums(level_of)

    inverse = Variable(-middle / most)
    first = sums_for(inverse, 0)
    scale = where(first.ll != 0, first.scale, 0)
    best = BestFit(scale, scale * first.lx)
    for first_step, last_step in ((-9, -6), (-5, 4), (5, 9)):
        for step in loop(first_step, last_step + 1):
            with when(step != 0):
                tried = floats(-(middle + 0.1 * to_floats(step))) / most
                inverse.set(tried, only=best.offer(sums_for(tried, last_step)))
    empty = abs(most) < NEGLIGIBLE
    for i in loop(x.count):
        levels[i] = where(empty, 0, nearest_within(inverse * x[i], -middle, middle - 1) + middle)
    return where(empty, 0, best.scale)


def fit_centred_by_moves(part: Weighted, middle: int, levels: Rows) -> Value:
    """Fit as `fit_centred` does, but from one scale, by moving single levels."""
    x, most = part.x, extreme(part.x)
    inverse = -middle / most
    signed = each(x.count, lambda i: nearest_float(inverse * x[i], -middle, middle - 1))

    def move(i: Value, rest: Sums) -> tuple[Value, Value]:
        level = nearest_float(x[i] * rest.ll / rest.lx, -middle, middle - 1)
        return level, part.along_with(i, level, rest).ll > 0

    scale = _move_levels(part, signed, part.sums(lambda i: signed[i]), move, lambda level: level)
    empty = abs(most) < NEGLIGIBLE
    for i in loop(x.count):
        levels[i] = where(empty, 0, to_ints(signed[i]) + middle)
    return where(empty, 0, scale)


def fit_positive(part: Weighted, top: int) -> tuple[Value, Rows]:
    """Return the scale and the levels, from 0 to `top`, of values that are seldom negative.

    ggml keeps these levels in bytes, so a negative one wraps around.
    """
    x, most = part.x, largest(part.x)

    def level_of(value: Value) -> Value:
        return nearest_float(value, -(2**22), top)

    def as_byte(level: Value) -> Value:
        return to_floats(to_ints(level) & 0xFF)

    def error(inverse: Value, level: Callable[[Value], Value]) -> Value:
        scale = 1 / inverse

        def term(i: Value) -> Value:
            miss = x[i] - scale * level(inverse * x[i])
            return part.weights[i] * miss * miss

        return total(x.count, term)

    def move(i: Value, rest: Sums) -> tuple[Value, Value]:
        return level_of(x[i] * rest.ll / rest.lx), rest.ll > 0

    inverse = Variable(top / most)
    least = Variable(error(inverse, lambda value: to_floats(nearest(value) & 0xFF)))
    for step in loop(-4, 5):
        with when(step != 0):
            tried = floats(0.1 * to_floats(step) + top) / most
            tried_error = error(tried, level_of)
            inverse.set(tried, only=tried_error < least)
            least.set(at_most(least, tried_error))
    sums = part.sums(lambda i: level_of(inverse * x[i]))
    levels = each(x.count, lambda i: as_byte(level_of(inverse * x[i])))
    scale = _move_levels(part, levels, sums, move, as_byte)
    empty = most < NEGLIGIBLE
    return where(empty, 0, scale), each(x.count, lambda i: where(empty, 0, to_ints(levels[i])))


def _move_levels(
    part: Weighted,
    levels: Rows,
    start: Sums,
    move: Callable[[Value, Sums], tuple[Value, Value]],
    as_stored: Callable[[Value], Value],
) -> Value:
    """Return the scale after up to five rounds of moving one level at a time, where that helps.

    From the sums of all other values, `move` gives a value's best level, and where it is allowed.
    """
    lx, ll = Variable(start.lx), Variable(start.ll)
    moving = Variable(any_lane(floats(0) == 0))
    for _ in loop(5):
        with when(moving):  # a lane that stopped earlier stays as it is in later rounds
            moving.set(False)
            for i in loop(part.count):
                rest = part.without(i, levels[i], Sums(lx, ll))
                level, allowed = move(i, rest)
                new = part.along_with(i, level, rest)
                better = allowed & (rest.lx > 0) & (level != levels[i])
                better &= new.lx * new.lx * ll > lx * lx * new.ll
                with when(any_lane(better)):
                    levels[i] = where(better, as_stored(level), levels[i])
                    lx.set(new.lx, only=better)
                    ll.set(new.ll, only=better)
                    moving.set(True)
    return where(ll > 0, lx / ll, 0)
