"""Operations across the lanes of a value."""

from collections.abc import Callable, Iterable, Sequence

from refold.kernels.trace import FLOAT, INDEX, INT, Type, declare, integer, processor
from refold.kernels.values import Operand, Value, as_type, compute, listed, where, widen


def get_lane(value: Value, lane: Operand) -> Value:
    return compute(value.type.lanes(0), f"extractelement {value}, {as_type(lane, INT)}")


def from_lanes(numbers: Sequence[Value]) -> Value:
    """Return a lane for each of these single values."""
    value = Value(numbers[0].type.lanes(len(numbers)), "poison")
    for lane, number in enumerate(numbers):
        value = compute(value.type, f"insertelement {value}, {number}, i32 {lane}")
    return value


def shuffle(a: Value, b: Value, places: Iterable[int]) -> Value:
    """Return the lanes at these places in `a` followed by `b`."""
    order = listed(list(places))
    return compute(a.type.lanes(order.width), f"shufflevector {a}, {b}, {order}")


def pick(value: Value, places: Iterable[int]) -> Value:
    """Return the lanes at these places."""
    return shuffle(value, Value(value.type, "poison"), places)


def join(parts: Sequence[Value]) -> Value:
    """Return the lanes of all parts, whose number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return shuffle(low, high, range(2 * low.width))


def interleave(a: Value, b: Value) -> Value:
    return shuffle(a, b, [lane + side for lane in range(a.width) for side in (0, a.width)])


def reinterpret(value: Value, element: Type) -> Value:
    """Return the same bits as lanes of another size."""
    kind = element.lanes(value.width * value.type.bits // element.bits)
    return compute(kind, f"bitcast {value} to {kind}")


def fold(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the lower half of the lanes with the upper, until a single value is left."""
    assert value.width.bit_count() == 1
    while half := value.width // 2:
        value = combine(pick(value, range(half)), pick(value, range(half, 2 * half)))
    return get_lane(value, 0)


def mask_bits(mask: Value) -> Value:
    """Return an index with a bit for each lane that is true."""
    word = integer(mask.width)
    return widen(compute(word, f"bitcast {mask} to {word}"), INDEX)


def any_lane(mask: Value) -> Value:
    return mask_bits(mask) != 0


def permute(table: Value, places: Value) -> Value:
    """Return the floats at these places, modulo their number, the processor's `permute_width`."""
    name = {16: "x86.avx512.permvar.sf.512", 8: "x86.avx2.permps"}[table.width]
    call = declare(name, table.type, table.type, places.type)
    return compute(table.type, f"{call}({table}, {places})")


def look_up(numbers: Sequence[float], places: Value) -> Value:
    """Return the one of 16 floats that each lane chooses. The processor must `permute`."""
    width = processor().permute_width
    tables = [listed(numbers[first : first + width], FLOAT) for first in range(0, 16, width)]
    parts = [pick(places, range(i, i + width)) for i in range(0, places.width, width)]
    if len(tables) == 1:
        return join([permute(tables[0], part) for part in parts])
    return join([where(p > 7, permute(tables[1], p), permute(tables[0], p)) for p in parts])
