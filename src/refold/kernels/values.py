"""Numbers in a kernel, their arithmetic, and the loops and branches around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

from refold.kernels.compiler import current

LANES = 16
FLOAT, INT, INDEX = ir.FloatType(), ir.IntType(32), ir.IntType(64)
Operand: TypeAlias = "Value | float"
_Operator: TypeAlias = "Callable[[Value, Operand], Value]"


def builder() -> Any:
    return current.get().builder


def _arithmetic(for_floats: str, for_ints: str, *, swapped: bool = False) -> _Operator:
    def operator(a: Value, b: Operand) -> Value:
        emit = getattr(builder(), for_floats if a.is_float else for_ints)
        return Value(emit(*(_alike(b, a) if swapped else _alike(a, b))))

    return operator


def _comparison(symbol: str) -> _Operator:
    def operator(a: Value, b: Operand) -> Value:
        if not a.is_float:
            return Value(builder().icmp_signed(symbol, *_alike(a, b)))
        compare = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered  # as C
        return Value(compare(symbol, *_alike(a, b)))

    return operator


class Value:
    """Lanes of float32, int32 or bool, or a single float32, int64 or bool.

    A single number that meets lanes goes to all of them, and a Python number takes the type of
    the value that it meets. `>>` and `//` treat integers as unsigned.
    """

    def __init__(self, code: Any) -> None:
        self._code, self.type = code, code.type

    @property
    def code(self) -> Any:
        return self._code

    @property
    def is_float(self) -> bool:
        return bool(getattr(self.type, "element", self.type) == FLOAT)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swapped=True)
    __floordiv__, __mod__ = _arithmetic("", "udiv"), _arithmetic("", "urem")
    __lshift__, __rlshift__ = _arithmetic("", "shl"), _arithmetic("", "shl", swapped=True)
    __rshift__ = _arithmetic("", "lshr")
    __and__, __or__, __xor__ = (
        _arithmetic("", "and_"),
        _arithmetic("", "or_"),
        _arithmetic("", "xor"),
    )
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return Value(builder().fneg(self.code))

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return float_function("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("A kernel's values are not known yet. Use `where` or `when`.")


class Variable(Value):
    """A value that a `loop` or a `when` may change, with `set` or `+=`.

    Assigning to a Python name would not do: their bodies are traced only once.
    """

    def __init__(self, initial: Value) -> None:
        self.type, self._place = initial.type, on_stack(initial.type)
        self.set(initial)

    @property
    def code(self) -> Any:
        return builder().load(self._place)

    def set(self, value: Operand, only: Value | None = None) -> None:
        """Change every lane, or `only` some."""
        value = value if only is None else where(only, value, self)
        builder().store(as_type(value, self.type), self._place)

    def __iadd__(self, other: Operand) -> Variable:
        self.set(self + other)
        return self


def on_stack(kind: Any, count: int = 1) -> Any:
    block = builder().block
    builder().position_at_start(builder().function.entry_basic_block)
    place = builder().alloca(kind, count)
    builder().position_at_end(block)
    return place


def as_type(operand: Operand, kind: Any) -> Any:
    """The code for an operand as this LLVM type, which may have more lanes or narrower integers."""
    element = getattr(kind, "element", kind)
    if not isinstance(operand, Value):
        assert element == FLOAT or isinstance(operand, int), operand
        code = element(float(operand) if element == FLOAT else operand)
    elif operand.type == kind:
        return operand.code
    else:
        code = operand.code if operand.type == element else builder().trunc(operand.code, element)
    if kind == element:
        return code
    first = builder().insert_element(kind(None), code, INT(0))
    return builder().shuffle_vector(first, first, ir.VectorType(INT, kind.count)(None))


def _alike(*operands: Operand) -> list[Any]:
    kinds = [operand.type for operand in operands if isinstance(operand, Value)]
    kind = max(kinds, key=lambda kind: getattr(kind, "count", 0))
    return [as_type(operand, kind) for operand in operands]


def floats(value: Operand, width: int = LANES) -> Value:
    return Value(as_type(value, ir.VectorType(FLOAT, width)))


def ints(value: Operand, width: int = LANES) -> Value:
    return Value(as_type(value, ir.VectorType(INT, width)))


def listed_ints(numbers: Sequence[int]) -> Value:
    """A lane for each number."""
    return Value(ir.VectorType(INT, len(numbers))(list(numbers)))


def where(mask: Value, yes: Operand, no: Operand) -> Value:
    """Choose lane by lane. Between two Python numbers, the type is that of `yes`."""
    if not isinstance(yes, Value) and not isinstance(no, Value):
        yes = Value((FLOAT if isinstance(yes, float) else INT)(yes))
    kind = _alike(yes, no)[0].type
    if isinstance(mask.type, ir.VectorType) and not isinstance(kind, ir.VectorType):
        kind = ir.VectorType(kind if kind == FLOAT else INT, mask.type.count)
    return Value(builder().select(mask.code, as_type(yes, kind), as_type(no, kind)))


def _conversion(instruction: str, element: Any) -> Callable[[Value], Value]:
    def convert(value: Value) -> Value:
        width = getattr(value.type, "count", 0)
        kind = ir.VectorType(element, width) if width else element
        return Value(getattr(builder(), instruction)(value.code, kind))

    return convert


to_floats = _conversion("sitofp", FLOAT)
to_ints = _conversion("fptosi", INT)  # toward zero; undefined, and not to be used, if it overflows
to_bits, from_bits = _conversion("bitcast", INT), _conversion("bitcast", FLOAT)


def intrinsic(name: str, result: Any, *operands: Any) -> Any:
    """Call one of LLVM's functions, on code rather than on `Value`s."""
    module, kind = builder().module, ir.FunctionType(result, [code.type for code in operands])
    declared = module.globals.get(f"llvm.{name}") or ir.Function(module, kind, f"llvm.{name}")
    return builder().call(declared, operands)


def float_function(name: str, value: Value) -> Value:
    """One of LLVM's, such as `sqrt`, `floor`, `log2` or `round` (which rounds ties away from 0)."""
    return Value(intrinsic(f"{name}.v{value.type.count}f32", value.type, value.code))


def sqrt(value: Value) -> Value:
    return float_function("sqrt", value)


def any_lane(mask: Value) -> Value:
    return Value(builder().bitcast(mask.code, ir.IntType(mask.type.count))) != 0


def permute(table: Value, places: Value) -> Value:
    """The floats at these places, modulo their number, which is the processor's `permute_width`."""
    name = {16: "x86.avx512.permvar.sf.512", 8: "x86.avx2.permps"}[table.type.count]
    return Value(intrinsic(name, table.type, table.code, places.code))


def look_up(numbers: Sequence[float], places: Value) -> Value:
    """The one of 16 floats that each lane's place chooses. The processor must `permute`."""
    width = current.get().processor.permute_width
    tables = [
        Value(ir.VectorType(FLOAT, width)(list(map(float, numbers[first : first + width]))))
        for first in range(0, 16, width)
    ]
    if width == LANES:
        return permute(tables[0], places)
    halves = [Value(shuffled(places.code, places.code, range(i, i + 8))) for i in (0, 8)]
    low, high = (where(h > 7, permute(tables[1], h), permute(tables[0], h)) for h in halves)
    return Value(shuffled(low.code, high.code, range(LANES)))


def shuffled(a: Any, b: Any, places: Sequence[int]) -> Any:
    """The code for these lanes of `a` followed by `b`."""
    return builder().shuffle_vector(a, b, listed_ints(places).code)


def loop(first: Operand, stop: Operand | None = None, step: int = 1) -> Iterator[Value]:
    """Like `range`, for a `for` that runs in the kernel. Its body cannot `break`."""
    start, stop = (0, first) if stop is None else (first, stop)
    counter, end = Variable(Value(as_type(start, INDEX))), Value(as_type(stop, INDEX))
    for _ in _repeated(lambda: counter < end):
        yield Value(counter.code)
        counter.set(Value(builder().add(counter.code, INDEX(step), flags=["nsw"])))


def lanes_in(mask: Value) -> Iterator[Value]:
    """Like `loop`, over the numbers of the lanes that are true."""
    word = builder().bitcast(mask.code, ir.IntType(mask.type.count))
    left = Variable(Value(builder().zext(word, INDEX)))
    for _ in _repeated(lambda: left != 0):
        yield Value(intrinsic("cttz.i64", INDEX, left.code, ir.IntType(1)(1)))
        left.set(left & left - 1)


def _repeated(condition: Callable[[], Value]) -> Iterator[None]:
    body, after = builder().append_basic_block(), builder().append_basic_block()
    builder().cbranch(condition().code, body, after)
    builder().position_at_end(body)
    yield
    builder().cbranch(condition().code, body, after)
    builder().position_at_end(after)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Like `if`, for a single bool in the kernel."""
    with builder().if_then(condition.code):
        yield
