"""Numbers in a kernel, and their arithmetic."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import TypeAlias

from refold.kernels.trace import (
    BOOL,
    FLOAT,
    INT,
    Type,
    declare,
    emit,
    emit_result,
    processor,
    reserve_stack,
)

LANES = 16
ROUNDER = 1.5 * 2**23  # adding this to a float within 2**22 leaves no bits for a fraction
_Operator: TypeAlias = "Callable[[Value, Operand], Value]"


def _arithmetic(for_floats: str, for_ints: str, *, swapped: bool = False) -> _Operator:
    def operator(a: Value, b: Operand) -> Value:
        if not (instruction := for_floats if a.is_float else for_ints):
            raise TypeError(f"There is no {for_floats or for_ints} of {a.type}.")
        first, second = _alike(b, a) if swapped else _alike(a, b)
        return compute(first.type, f"{instruction} {first}, {second.name}")

    return operator


def _comparison(for_floats: str, for_ints: str) -> _Operator:
    def operator(a: Value, b: Operand) -> Value:
        instruction = f"fcmp {for_floats}" if a.is_float else f"icmp {for_ints}"
        first, second = _alike(a, b)
        return compute(BOOL.lanes(first.width), f"{instruction} {first}, {second.name}")

    return operator


class Value:
    """Lanes of float32, integers or bools, or a single one.

    A single number that meets lanes goes to all of them, and a Python number takes the type of
    the value that it meets. `>>`, `//` and `%` treat integers as unsigned, and `<` as signed.
    Only `!=` holds for a NaN, as in C.
    """

    def __init__(self, kind: Type, name: str) -> None:
        self.type, self._name = kind, name

    @property
    def name(self) -> str:
        return self._name

    @property
    def width(self) -> int:
        return self.type.width

    @property
    def is_float(self) -> bool:
        return self.type.element == FLOAT.element

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swapped=True)
    __floordiv__, __mod__ = _arithmetic("", "udiv"), _arithmetic("", "urem")
    __lshift__, __rlshift__ = _arithmetic("", "shl"), _arithmetic("", "shl", swapped=True)
    __rshift__ = _arithmetic("", "lshr")
    __and__, __or__, __xor__ = _arithmetic("", "and"), _arithmetic("", "or"), _arithmetic("", "xor")
    __lt__, __le__ = _comparison("olt", "slt"), _comparison("ole", "sle")
    __gt__, __ge__ = _comparison("ogt", "sgt"), _comparison("oge", "sge")
    __eq__, __ne__ = _comparison("oeq", "eq"), _comparison("une", "ne")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return compute(self.type, f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return intrinsic("fabs", self) if self.is_float else where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("A kernel's values are not known yet. Use `where` or `when`.")


Operand: TypeAlias = Value | float


class Variable(Value):
    """A value that a `loop` or a `when` may change, with `set` or `+=`.

    Assigning to a Python name would not do: their bodies are traced only once.
    """

    def __init__(self, initial: Value) -> None:
        self.type, self._address = initial.type, reserve_stack(initial.type)
        self.set(initial)

    @property
    def name(self) -> str:
        return emit_result(f"load {self.type}, ptr {self._address}")

    def get(self) -> Value:
        """Return what it holds now, which later changes leave alone."""
        return Value(self.type, self.name)

    def set(self, value: Operand, only: Value | None = None) -> None:
        """Change every lane, or `only` some."""
        value = value if only is None else where(only, value, self)
        emit(f"store {as_type(value, self.type)}, ptr {self._address}")

    def __iadd__(self, other: Operand) -> Variable:
        self.set(self + other)
        return self


def compute(kind: Type, instruction: str) -> Value:
    """Add an instruction whose result has this type."""
    return Value(kind, emit_result(instruction))


def intrinsic(function: str, *operands: Value) -> Value:
    """Call one of LLVM's own functions, whose operands and result have one type.

    Use only those that every processor does inline. The others need a C library.
    """
    kind = operands[0].type
    call = declare(f"{function}.{kind.suffix}", kind, *[kind] * len(operands))
    return compute(kind, f"{call}({', '.join(map(str, operands))})")


def _literal(number: float, kind: Type) -> str:
    if kind.element == FLOAT.element:  # LLVM wants a float32 as the bits of the equal float64
        return "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", number))).hex()
    if not isinstance(number, int) or not -(1 << kind.bits - 1) <= number < 1 << kind.bits:
        raise TypeError(f"{number} is no {kind.element}.")
    return str(int(number) - (number >= 1 << kind.bits - 1) * (1 << kind.bits))


def as_type(operand: Operand, kind: Type) -> Value:
    """Return an operand in this type, which may have lanes where it has none, or fewer bits."""
    if not isinstance(operand, Value):
        literal = _literal(operand, kind)
        return Value(kind, f"splat ({kind.element} {literal})" if kind.width else literal)
    if operand.type == kind:
        return operand
    same_sort = operand.is_float == (kind.element == FLOAT.element)
    if not same_sort or operand.type.bits < kind.bits or operand.width not in (0, kind.width):
        raise TypeError(f"A value of {operand.type} meets one of {kind}. Convert one of them.")
    if operand.type.bits > kind.bits:
        operand = convert("trunc", operand, kind)
    if operand.width == kind.width:
        return operand
    first = compute(kind, f"insertelement {kind} poison, {operand}, i32 0")
    everywhere = f"{INT.lanes(kind.width)} zeroinitializer"
    return compute(kind, f"shufflevector {first}, {kind} poison, {everywhere}")


def _alike(*operands: Operand) -> list[Value]:
    kinds = [operand.type for operand in operands if isinstance(operand, Value)]
    kind = max(kinds, key=lambda kind: kind.width)
    return [as_type(operand, kind) for operand in operands]


def floats(value: Operand, width: int = LANES) -> Value:
    return as_type(value, FLOAT.lanes(width))


def ints(value: Operand, width: int = LANES) -> Value:
    return as_type(value, INT.lanes(width))


def listed(numbers: Sequence[float], kind: Type = INT) -> Value:
    """Return a lane for each number."""
    elements = ", ".join(f"{kind.element} {_literal(number, kind)}" for number in numbers)
    return Value(kind.lanes(len(numbers)), f"<{elements}>")


def where(mask: Value, yes: Operand, no: Operand) -> Value:
    """Choose lane by lane. Between two Python numbers, the type is that of `yes`."""
    if not isinstance(yes, Value) and not isinstance(no, Value):
        yes = as_type(yes, (FLOAT if isinstance(yes, float) else INT).lanes(mask.width))
    yes, no = _alike(yes, no)
    if mask.width and not yes.width:
        yes, no = ((floats if one.is_float else ints)(one, mask.width) for one in (yes, no))
    return compute(yes.type, f"select {mask}, {yes}, {no}")


def at_least(value: Value, bound: Operand) -> Value:
    """Return `bound` where the value is below it. A NaN stays."""
    return where(value < bound, bound, value)


def at_most(value: Value, bound: Operand) -> Value:
    """Return `bound` where the value is above it. A NaN stays."""
    return where(value > bound, bound, value)


def larger(a: Value, b: Operand) -> Value:
    """Return `a` where it is above `b`, and else `b`, so also where `a` is a NaN."""
    return where(a > b, a, b)


def smaller(a: Value, b: Operand) -> Value:
    """Return `a` where it is below `b`, and else `b`, so also where `a` is a NaN."""
    return where(a < b, a, b)


def convert(instruction: str, value: Value, element: Type) -> Value:
    """Convert each lane with one of LLVM's instructions."""
    kind = element.lanes(value.width)
    return value if kind == value.type else compute(kind, f"{instruction} {value} to {kind}")


def widen(value: Value, element: Type = INT, *, signed: bool = False) -> Value:
    """Return the same integers in more bits. A bool gives 0 or 1."""
    return convert("sext" if signed else "zext", value, element)


def to_floats(value: Value) -> Value:
    return convert("sitofp", value, FLOAT)


def to_ints(value: Value) -> Value:
    """Round toward zero. A lane that overflows is undefined, and only `where` may discard it."""
    return convert("fptosi", value, INT)


def to_bits(value: Value) -> Value:
    return convert("bitcast", value, INT)


def from_bits(value: Value) -> Value:
    return convert("bitcast", value, FLOAT)


def sqrt(value: Value) -> Value:
    return intrinsic("sqrt", value)


def with_sign_of(size: Operand, other: Value) -> Value:
    return intrinsic("copysign", *_alike(size, other))


def rint(value: Value) -> Value:
    """Round to the nearest whole float, with ties to even."""
    if processor().rounds:
        return intrinsic("rint", value)
    size = abs(value)
    return with_sign_of(where(size < 2.0**23, size + 2.0**23 - 2.0**23, size), value)


def rint_small(value: Value) -> Value:
    """Round as `rint` does and never slower, within 2**22 and with a zero of either sign."""
    return rint(value) if processor().rounds else value + ROUNDER - ROUNDER


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """Return `a * b + c`, rounded once or twice as the processor likes: not for stored bytes."""
    return intrinsic("fmuladd", a, b, c)
