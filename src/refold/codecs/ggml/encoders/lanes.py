"""A SIMD type for kernels: one float32, int32 or bool for each of `LANES` blocks.

Code that is written for one block then runs on all of them, with `where` in place of `if`. Unlike
a loop that LLVM may or may not vectorize, it always gives vector code, with sums in registers.
Operators work lane by lane, and a plain number takes the type of the lanes that it meets.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
# For annotations. `Rows` points at consecutive lanes, and `rows + n` at those from the nth on.
Floats: TypeAlias = Any
Ints: TypeAlias = Any
Rows: TypeAlias = Any

_I32 = ir.IntType(32)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def lanewise(function: _Function) -> _Function:
    """A function for kernels alone. It compiles once, in half the time that `jit.inline` takes."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(_Function, njit(**options)(function))


class _Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"lanes({element})")


@register_model(_Lanes)
class _Vector(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        element = manager.lookup(lanes.element).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, LANES))


_FLOATS, _INTS, _MASK = _Lanes(types.float32), _Lanes(types.int32), _Lanes(types.boolean)
_FLOAT_VECTOR, _INT_VECTOR = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)

# What emits the code of a function, from an IR builder and the operands.
_Emit = Callable[..., Any]


def _shuffled(builder: Any, a: Any, b: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(places)), places))


def _spread(context: Any, builder: Any, value: Any, given: Any, lanes: _Lanes) -> Any:
    if isinstance(given, _Lanes):
        return value
    number = context.cast(builder, value, given, lanes.element)
    one = builder.insert_element(context.get_value_type(lanes)(ir.Undefined), number, _I32(0))
    return _shuffled(builder, one, one, [0] * LANES)


def _lanes_among(*operands: Any) -> _Lanes | None:
    kinds = {operand for operand in operands if not isinstance(operand, types.Number)}
    kind = kinds.pop() if len(kinds) == 1 else None
    return kind if isinstance(kind, _Lanes) else None


def _define_operator(function: Any, emits: dict[_Lanes, _Emit], result: Any = None) -> None:
    def typer(a: Any, b: Any) -> Any:
        lanes = _lanes_among(a, b)
        return (result or lanes) if lanes in emits else None

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        lanes = _lanes_among(*signature.args)
        assert lanes
        pairs = zip(operands, signature.args, strict=True)
        return emits[lanes](builder, *(_spread(context, builder, *pair, lanes) for pair in pairs))

    type_callable(function)(lambda context: typer)
    for kinds in ((_Lanes, _Lanes), (_Lanes, types.Number), (types.Number, _Lanes)):
        lower_builtin(function, *kinds)(lower)


def _define_comparison(function: Any, symbol: str) -> None:
    floats = _IR.fcmp_unordered if symbol == "!=" else _IR.fcmp_ordered  # as C treats a NaN
    emits: dict[_Lanes, _Emit] = {
        _FLOATS: lambda builder, a, b: floats(builder, symbol, a, b),
        _INTS: lambda builder, a, b: builder.icmp_signed(symbol, a, b),
    }
    _define_operator(function, emits, _MASK)


_IR = ir.IRBuilder
for _name, _emits in {
    "add": {_FLOATS: _IR.fadd, _INTS: _IR.add},
    "sub": {_FLOATS: _IR.fsub, _INTS: _IR.sub},
    "mul": {_FLOATS: _IR.fmul, _INTS: _IR.mul},
    "truediv": {_FLOATS: _IR.fdiv},
    "floordiv": {_INTS: _IR.udiv},
    "lshift": {_INTS: _IR.shl},
    "rshift": {_INTS: _IR.lshr},
    "and_": {_INTS: _IR.and_, _MASK: _IR.and_},
    "or_": {_INTS: _IR.or_, _MASK: _IR.or_},
}.items():
    _define_operator(getattr(operator, _name), _emits)
    _define_operator(getattr(operator, f"i{_name.rstrip('_')}"), _emits)
for _name, _symbol in {"lt": "<", "gt": ">", "eq": "==", "ne": "!="}.items():
    _define_comparison(getattr(operator, _name), _symbol)


def _function(operand: _Lanes, result: Any, emit: _Emit) -> Any:
    def typer(typing: Any, value: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
            return emit(builder, _spread(context, builder, operands[0], value, operand))

        return (result(value), lower) if _lanes_among(value, operand) else None

    return intrinsic(typer)


def _from_llvm(name: str) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        kind = ir.FunctionType(_FLOAT_VECTOR, [_FLOAT_VECTOR])
        declared = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
        return builder.call(declared, [value])

    return _function(_FLOATS, _FLOATS, emit)


def _any(builder: Any, mask: Any) -> Any:
    word = builder.bitcast(mask, ir.IntType(LANES))
    return builder.icmp_unsigned("!=", word, word.type(0))


floats = _function(_FLOATS, _FLOATS, lambda builder, value: value)
ints = _function(_INTS, _INTS, lambda builder, value: value)
to_floats = _function(_INTS, _FLOATS, lambda builder, value: builder.sitofp(value, _FLOAT_VECTOR))
# Toward zero. The result is undefined, and must not be used, where it does not fit.
to_ints = _function(_FLOATS, _INTS, lambda builder, value: builder.fptosi(value, _INT_VECTOR))
to_bits = _function(_FLOATS, _INTS, lambda builder, value: builder.bitcast(value, _INT_VECTOR))
from_bits = _function(_INTS, _FLOATS, lambda builder, value: builder.bitcast(value, _FLOAT_VECTOR))
any_lane = _function(_MASK, types.boolean, _any)
fabs, sqrt, floor, log2, round_away = map(_from_llvm, ("fabs", "sqrt", "floor", "log2", "round"))


def _where(typing: Any, mask: Any, yes: Any, no: Any) -> Any:
    lanes = _lanes_among(yes, no)

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        assert lanes
        pairs = zip(operands[1:], (yes, no), strict=True)
        return builder.select(operands[0], *(_spread(context, builder, *p, lanes) for p in pairs))

    return (lanes(mask, yes, no), lower) if lanes and mask == _MASK else None


def _on_stack(lanes: _Lanes) -> Any:
    def typer(typing: Any, count: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
            return cgutils.alloca_once(builder, context.get_value_type(lanes), count.literal_value)

        known = isinstance(count, types.IntegerLiteral)
        return (types.CPointer(lanes)(count), lower) if known else None

    return intrinsic(prefer_literal=True)(typer)


def _rows_from(rows: Any, start: Any) -> Any:
    is_rows = isinstance(rows, types.CPointer) and isinstance(rows.dtype, _Lanes)
    return rows if is_rows and isinstance(start, types.Integer) else None


where = intrinsic(_where)
float_rows, int_rows = _on_stack(_FLOATS), _on_stack(_INTS)  # of a constant number, not cleared
type_callable(operator.add)(lambda context: _rows_from)
lower_builtin(operator.add, types.CPointer, types.Integer)(
    lambda context, builder, signature, operands: builder.gep(operands[0], operands[1:])
)


def _addresses(context: Any, builder: Any, signature: Any, operands: Any, kind: Any) -> list[Any]:
    """Pointers to a `kind` in each lane's row, for operands that start (matrix, row, column)."""
    matrix = context.make_array(signature.args[0])(context, builder, operands[0])
    width = builder.extract_value(matrix.shape, 1)
    start = builder.gep(matrix.data, [builder.add(builder.mul(operands[1], width), operands[2])])
    places = (builder.gep(start, [builder.mul(width, width.type(lane))]) for lane in range(LANES))
    return [builder.bitcast(place, kind.as_pointer()) for place in places]


def _load_four(typing: Any, matrix: Any, row: Any, column: Any, rows: Any) -> Any:
    """Four columns of `LANES` rows of a float32 matrix, into `rows`.

    Values move only within groups of four lanes, which every SIMD unit does cheaply.
    """

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        def joined(parts: list[Any]) -> Any:
            if len(parts) == 1:
                return parts[0]
            low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
            return _shuffled(builder, low, high, list(range(4 * len(parts))))

        def mixed(a: Any, b: Any, *places: int) -> Any:
            groups = range(0, LANES, 4)
            return _shuffled(builder, a, b, [group + place for group in groups for place in places])

        sources = _addresses(
            context, builder, signature, operands, ir.VectorType(ir.FloatType(), 4)
        )
        fours = [builder.load(source, align=4) for source in sources]
        a, b, c, d = (joined(fours[start::4]) for start in range(4))
        for i in (0, 2):
            ab, cd = (mixed(*pair, i, LANES + i, i + 1, LANES + i + 1) for pair in ((a, b), (c, d)))
            for j in (0, 2):
                target = builder.gep(operands[3], [_I32(i + j // 2)])
                builder.store(mixed(ab, cd, j, j + 1, LANES + j, LANES + j + 1), target)

    return types.void(matrix, types.intp, types.intp, rows), lower


def _store_word(typing: Any, matrix: Any, row: Any, column: Any, word: Any) -> Any:
    """Each lane's four bytes, at a column of its row of a uint8 matrix."""

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        for lane, target in enumerate(_addresses(context, builder, signature, operands, _I32)):
            builder.store(builder.extract_element(operands[3], _I32(lane)), target, align=1)

    return types.void(matrix, types.intp, types.intp, word), lower


def _prefetch(typing: Any, matrix: Any, place: Any) -> Any:
    """Start to fetch the cache line of an element, counted row by row. It may lie past the end."""

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        data = context.make_array(matrix)(context, builder, operands[0]).data
        address = builder.bitcast(builder.gep(data, operands[1:]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        declared = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(declared, [address, _I32(0), _I32(3), _I32(1)])  # to read, to keep, as data

    return types.void(matrix, types.intp), lower


load_four, store_word, prefetch = map(intrinsic, (_load_four, _store_word, _prefetch))
