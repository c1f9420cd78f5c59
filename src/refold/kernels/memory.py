"""Memory in a kernel: raw pointers, and the NumPy arrays that it is called with.

Nothing checks their bounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from operator import mul
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from refold.kernels.control import Run, index, loop
from refold.kernels.lanes import from_lanes, get_lane
from refold.kernels.small_floats import from_bf16, from_f16, to_bf16, to_f16
from refold.kernels.trace import (
    FLOAT,
    INDEX,
    INT,
    Type,
    add_table,
    declare,
    emit,
    emit_result,
    integer,
    reserve_stack,
)
from refold.kernels.values import Operand, Value, as_type, compute, widen

_Conversion = Callable[[Value], Value]
_HALVES: dict[np.dtype[Any], tuple[_Conversion, _Conversion]] = {
    np.dtype(ml_dtypes.bfloat16): (to_bf16, from_bf16),
    np.dtype(np.float16): (to_f16, from_f16),
}


class Pointer:
    """Consecutive values of one type, as they are stored. `pointer + n` skips n of them."""

    def __init__(self, kind: Type, address: str) -> None:
        self.type, self.address = kind, address

    def __add__(self, count: Operand) -> Pointer:
        step = f"getelementptr {self.type}, ptr {self.address}, {index(count)}"
        return Pointer(self.type, emit_result(step))

    def __getitem__(self, place: Operand) -> Value:
        """Load a value. A single int32 is loaded as an index."""
        value = self.load(place)
        return widen(value, INDEX, signed=True) if self.type == INT else value

    def __setitem__(self, place: Operand, value: Operand) -> None:
        emit(f"store {as_type(value, self.type)}, ptr {(self + place).address}, align 1")

    def load(self, place: Operand = 0) -> Value:
        return compute(self.type, f"load {self.type}, ptr {(self + place).address}, align 1")

    def of(self, element: Type, width: int = 0) -> Pointer:
        """Return the same memory as single numbers of this type, or as lanes of them."""
        return Pointer(element.lanes(width), self.address)

    def gather(self, places: Value) -> Value:
        """Return the value at each lane's place."""
        return from_lanes([self.load(get_lane(places, lane)) for lane in range(places.width)])

    def prefetch(self) -> None:
        """Start to fetch this line of memory into the cache. It need not exist."""
        call = declare("prefetch.p0", "void", "ptr", INT, INT, INT)
        emit(f"{call}(ptr {self.address}, i32 0, i32 3, i32 1)")

    def as_number(self) -> Value:
        return compute(INDEX, f"ptrtoint ptr {self.address} to i64")


class Buffer:
    """A contiguous NumPy array, indexed as if it were flat, by a place or a `Run` of them.

    Floats are read as float32, and rounded when written. Narrow integers are read as int32 lanes
    or a single index, and cut when written. The spare lanes of a short run are read as zeros.
    """

    def __init__(self, dtype: DTypeLike, address: str, shape: tuple[Value, ...] = ()) -> None:
        self.dtype, self.shape = np.dtype(dtype), shape
        self.raw = Pointer(_stored_type(self.dtype), address)

    @property
    def size(self) -> Value:
        return reduce(mul, self.shape)

    def row(self, number: Operand) -> Buffer:
        """Return one of the slices along the first axis."""
        rest = self.shape[1:]
        return Buffer(self.dtype, (self.raw + reduce(mul, rest, number)).address, rest)

    def __add__(self, count: Operand) -> Buffer:
        return Buffer(self.dtype, (self.raw + count).address)

    def __getitem__(self, place: Operand | Run) -> Value:
        if not isinstance(place, Run):
            return self._decode(self.raw.load(place))
        source = self.raw + place.start
        if place.length is not None:
            spare = self._spare(place.width)
            spare.of(spare.type, place.width)[0] = 0
            _copy(source, spare, place.length)
            source = spare
        return self._decode(source.of(source.type, place.width).load())

    def __setitem__(self, place: Operand | Run, value: Operand) -> None:
        if self.dtype in _HALVES:
            width = value.width if isinstance(value, Value) else 0
            value = _HALVES[self.dtype][0](as_type(value, FLOAT.lanes(width)))
        if not isinstance(place, Run):
            self.raw[place] = value
        elif place.length is None:
            (self.raw + place.start).of(self.raw.type, place.width)[0] = value
        else:
            spare = self._spare(place.width)
            spare.of(spare.type, place.width)[0] = value
            _copy(spare, self.raw + place.start, place.length)

    def gather(self, places: Value) -> Value:
        """Return the value at each lane's place."""
        return self._decode(self.raw.gather(places))

    def _decode(self, stored: Value) -> Value:
        if self.dtype in _HALVES:
            return _HALVES[self.dtype][1](widen(stored))
        if stored.is_float or stored.type.bits == INDEX.bits:
            return stored
        return widen(stored, INT if stored.width else INDEX, signed=self.dtype.kind == "i")

    def _spare(self, width: int) -> Pointer:
        return Pointer(self.raw.type, reserve_stack(self.raw.type, width))


def _stored_type(dtype: np.dtype[Any]) -> Type:
    if dtype != np.float32 and dtype not in _HALVES and dtype.kind not in "iu":
        raise TypeError(f"A kernel takes no array of {dtype}. Give it the bits, or cast it.")
    return FLOAT if dtype == np.float32 else integer(8 * dtype.itemsize)


def _copy(source: Pointer, target: Pointer, count: Value) -> None:
    for i in loop(count):
        target[i] = source.load(i)


def round_to(dtype: DTypeLike, value: Value) -> Value:
    """Return the nearest value that float16, bfloat16 or a wider float type holds."""
    if np.dtype(dtype).itemsize >= 4:
        return value
    encode, decode = _HALVES[np.dtype(dtype)]
    return decode(encode(value))


def scratch(dtype: DTypeLike, *shape: int) -> Buffer:
    """Return an array on the stack. A kernel may have about 400 kB of them."""
    address = reserve_stack(_stored_type(np.dtype(dtype)), math.prod(shape))
    return Buffer(dtype, address, tuple(map(index, shape)))


def table(numbers: NDArray[Any]) -> Pointer:
    """Return integers for the kernel to read, as int32, starting on a cache line."""
    spare = np.empty(numbers.size + 16, np.int32)
    aligned = spare[-spare.ctypes.data % 64 // 4 :][: numbers.size]
    aligned[:] = numbers.ravel()
    return Pointer(INT, add_table(aligned))
