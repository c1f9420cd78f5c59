"""Steps that the encoders share. Each has C's result for every input, overflow included."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from refold.kernels.memory import Rows, float_rows, int_rows, one_row
from refold.kernels.values import (
    Operand,
    Value,
    Variable,
    floats,
    from_bits,
    loop,
    sqrt,
    to_bits,
    to_ints,
    where,
)

NEGLIGIBLE = 1e-15  # most searches take a sub-block with nothing larger for zeros
_ROUNDER = 1.5 * 2**23  # adding this leaves no bits for a fraction

# The raw bits of a block's fields, by their names in `formats`. Bits beyond a field's width drop.
Fields: TypeAlias = Mapping[str, Rows]


class Block(NamedTuple):
    """What an encoder is given, with a block in each lane."""

    x: Rows
    importance: Rows | None
    row_variance: Value | None  # the mean square of the block's row, for the types that ask

    def weights(self, number: Operand, count: int, variance: Value) -> Rows:
        """What errors weigh in a sub-block: by importance and size, or else by their squares."""
        x = self.x.part(number, count)
        if self.importance is None:
            return each(count, lambda i: x[i] * x[i])
        importance = self.importance.part(number, count)
        return each(count, lambda i: importance[i] * sqrt(variance + x[i] * x[i]))

    def variance(self, factor: int) -> Value:
        """A multiple of the mean square."""
        return factor * sum_of_squares(self.x) / self.x.count


class Half(NamedTuple):
    bits: Rows
    value: Value


def half(value: Value) -> Half:
    """`value` rounded to a float16."""
    size, sign = abs(value), to_bits(value) & -(2**31)
    # Adding a number 2**13 times as large rounds off the bits that a float16 lacks.
    large = from_bits(to_bits(at_least(size, 2.0**-14)) & 0x7F800000) * 2.0**13
    rounded = where(size >= 65520, float("inf"), size + large - large)
    normal = (to_bits(rounded) >> 13) - ((127 - 15) << 10)
    finite = where(rounded < 2.0**-14, to_ints(rounded * 2.0**24), normal)
    word = where(size < 65520, finite, where(size >= 65520, 0x7C00, 0x7E00))
    return Half(one_row(word | sign >> 16), from_bits(to_bits(rounded) | sign))


def each(count: int, function: Callable[[Value], Value]) -> Rows:
    """The rows that `function` gives for the numbers below `count`."""
    for i in loop(count):
        value = function(i)
        rows = float_rows(count) if value.is_float else int_rows(count)
        rows[i] = value
    return rows


def total(count: int, term: Callable[[Value], Value]) -> Value:
    """The sum of the terms for the numbers below `count`, added in order."""
    result = Variable(floats(0))
    for i in loop(count):
        result += term(i)
    return result


def sum_of_squares(x: Rows) -> Value:
    return total(x.count, lambda i: x[i] * x[i])


def at_least(value: Value, bound: Operand) -> Value:
    return where(value < bound, bound, value)


def at_most(value: Value, bound: Operand) -> Value:
    return where(value > bound, bound, value)


def nearest(value: Value) -> Value:
    """ggml's rounding to an integer: ties to even, and beyond 2**22 whatever the bits give."""
    return (to_bits(value + _ROUNDER) & 0x7FFFFF) - 0x400000


def nearest_within(value: Value, low: int, high: int) -> Value:
    return at_most(at_least(nearest(value), low), high)


def nearest_float(value: Value, low: int, high: int) -> Value:
    """`nearest_within` as a float, in fewer instructions than converting it would take."""
    shifted = from_bits(to_bits(value + _ROUNDER) & 0x7FFFFF | 0x4B000000)
    return at_most(at_least(shifted, _ROUNDER + low), _ROUNDER + high) - _ROUNDER


def rounded_small(value: Value) -> Value:
    """`nearest` as a float, for a value that is known to be within 2**22."""
    return value + _ROUNDER - _ROUNDER


def truncated(value: Value) -> Value:
    """C's cast to a byte on x86, where an infinity or a NaN gives 0."""
    return where(abs(value) < 2.0**31, to_ints(value), 0)


def inverse_or_zero(value: Value) -> Value:
    return where(value != 0, 1 / value, 0)


def largest(x: Rows) -> Value:
    """The greatest value, or 0 if none is positive. A NaN wins only as the last, as in ggml."""
    most = Variable(floats(0))
    for i in loop(x.count):
        most.set(where(most > x[i], most, x[i]))
    return most


def largest_size(x: Rows) -> Value:
    most = Variable(floats(0))
    for i in loop(x.count):
        most.set(at_least(most, abs(x[i])))
    return most


def extreme(x: Rows) -> Value:
    """The first of the values that lie farthest from 0."""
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
