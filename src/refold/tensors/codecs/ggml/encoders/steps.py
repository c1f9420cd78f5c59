"""Steps that the encoders share. Each has C's result for every input, overflow included."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import NamedTuple, TypeAlias

from refold.kernels.control import loop, when
from refold.kernels.lanes import any_lane
from refold.kernels.rows import Rows, each, one_row, total
from refold.kernels.small_floats import from_f16, to_f16
from refold.kernels.values import (
    ROUNDER,
    Operand,
    Value,
    Variable,
    at_least,
    at_most,
    floats,
    from_bits,
    larger,
    rint_small,
    smaller,
    sqrt,
    to_bits,
    to_ints,
    where,
)

NEGLIGIBLE = 1e-15  # most searches take a sub-block with nothing larger for zeros

# The raw bits of a block's fields, by their names in `formats`. Bits beyond a field's width drop.
Fields: TypeAlias = Mapping[str, Rows]


class Block(NamedTuple):
    """What an encoder is given, with a block in each lane."""

    x: Rows
    importance: Rows | None
    row_variance: Value | None  # the mean square of the block's row, for the types that ask

    def weights(self, number: Operand, count: int, variance: Value) -> Rows:
        """Return the weights of a sub-block's errors: by importance and size, else by squares."""
        x = self.x.part(number, count)
        if self.importance is None:
            return each(count, lambda i: x[i] * x[i])
        importance = self.importance.part(number, count)
        return each(count, lambda i: importance[i] * sqrt(variance + x[i] * x[i]))

    def variance(self, factor: int) -> Value:
        """Return a multiple of the mean square."""
        return factor * sum_of_squares(self.x) / self.x.count


class Half(NamedTuple):
    bits: Rows
    value: Value


def half(value: Value) -> Half:
    """Round to a float16."""
    word = to_f16(value)
    return Half(one_row(word), from_f16(word))


def sum_of_squares(x: Rows) -> Value:
    return total(x.count, lambda i: x[i] * x[i])


def nearest(value: Value) -> Value:
    """Round as ggml does: ties to even, and beyond 2**22 to whatever the bits give."""
    return (to_bits(value + ROUNDER) & 0x7FFFFF) - 0x400000


def nearest_within(value: Value, low: int, high: int) -> Value:
    return at_most(at_least(nearest(value), low), high)


def nearest_float(value: Value, low: int, high: int) -> Value:
    """Return `nearest_within` as a float, in fewer instructions than converting it would take."""
    shifted = from_bits(to_bits(value + ROUNDER) & 0x7FFFFF | 0x4B000000)
    return at_most(at_least(shifted, ROUNDER + low), ROUNDER + high) - ROUNDER


def round_rows(
    levels: Rows, position: Callable[[Value], Value], least: Value, most: Value, top: int
) -> None:
    """Fill `levels` as `nearest_float` would from 0 to `top`, given bounds on the positions.

    There is a loop for each set of precautions, and the one with the fewest that will do is run.
    """
    below, above = any_lane(~(least >= -0.5)), any_lane(~(most < top + 0.5))
    overflows = any_lane(~((abs(least) < 2.0**21) & (abs(most) < 2.0**21)))
    for raises, lowers in product((False, True), repeat=2):
        with when((below == raises) & (above == lowers) & ~overflows):
            for i in loop(levels.count):
                # With a bound of 0, LLVM would use two instructions.
                value = larger(position(i), -0.25) if raises else position(i)
                levels[i] = rint_small(smaller(value, top) if lowers else value)
    with when(overflows):
        for i in loop(levels.count):
            levels[i] = nearest_float(position(i), 0, top)


def truncate(value: Value) -> Value:
    """Cast to a byte as C does on x86, where an infinity or a NaN gives 0."""
    return where(abs(value) < 2.0**31, to_ints(value), 0)


def inverse_or_zero(value: Value) -> Value:
    return where(value != 0, 1 / value, 0)


def largest(x: Rows) -> Value:
    """Return the greatest value, or 0 if none is positive. As in ggml, only a last NaN wins."""
    most = Variable(floats(0))
    for i in loop(x.count):
        most.set(larger(most, x[i]))
    return most


def largest_size(x: Rows) -> Value:
    most = Variable(floats(0))
    for i in loop(x.count):
        most.set(at_least(most, abs(x[i])))
    return most


def extreme(x: Rows) -> Value:
    """Return the first of the values that lie farthest from 0."""
    found, size = Variable(floats(0)), Variable(floats(0))
    for i in loop(x.count):
        found.set(x[i], only=abs(x[i]) > size)
        size.set(at_least(size, abs(x[i])))
    return found


def bounds(x: Rows) -> tuple[Value, Value]:
    low, high = Variable(x[0]), Variable(x[0])
    for i in loop(1, x.count):
        low.set(at_most(low, x[i]))
        high.set(at_least(high, x[i]))
    return low, high
