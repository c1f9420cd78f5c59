"""Loops and branches that run in a kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from refold.kernels.lanes import mask_bits
from refold.kernels.trace import BOOL, INDEX, INT, declare, emit, new_name
from refold.kernels.values import LANES, Operand, Value, Variable, as_type, compute, listed, widen


class Run(NamedTuple):
    """Consecutive places of an array, one for each lane. A short run fills only `length` lanes."""

    start: Value | int
    width: int = LANES
    length: Value | None = None

    @property
    def mask(self) -> Value:
        """Which lanes are filled."""
        return listed(range(self.width)) < (self.width if self.length is None else self.length)


def index(number: Operand) -> Value:
    """Return a single 64-bit integer, the type of all places and counts."""
    if isinstance(number, Value) and not number.is_float:
        number = widen(number, INDEX, signed=number.type == INT)
    return as_type(number, INDEX)


def loop(first: Operand, stop: Operand | None = None, step: Operand = 1) -> Iterator[Value]:
    """Loop in the kernel as `range` does. The body cannot `break`."""
    start, stop = (0, first) if stop is None else (first, stop)
    counter, end = Variable(index(start)), Variable(index(stop))
    for _ in repeat_while(lambda: counter < end):
        yield counter.get()
        counter.set(compute(INDEX, f"add nsw {counter}, {index(step).name}"))


def unrolled(first: Operand, stop: Operand, times: int) -> Iterator[Value]:
    """Loop as `loop` does, with the code of a short body repeated."""
    whole = index(stop) - (index(stop) - first) % times
    for start in loop(first, whole, times):
        yield from (start + i for i in range(times))
    yield from loop(whole, stop)


def runs(first: Operand, stop: Operand | None = None, width: int = LANES) -> Iterator[Run]:
    """Loop a run at a time. The body is traced again for the last run, which is short."""
    start, stop = (0, first) if stop is None else (first, stop)
    rest = (index(stop) - start) % width
    whole = index(stop) - rest
    for place in loop(start, whole, width):
        yield Run(place, width)
    with when(rest > 0):
        yield Run(whole, width, rest)


def lanes_in(mask: Value) -> Iterator[Value]:
    """Loop over the numbers of the lanes that are true."""
    left, trailing_zeros = Variable(mask_bits(mask)), declare("cttz.i64", INDEX, INDEX, BOOL)
    for _ in repeat_while(lambda: left != 0):
        yield compute(INDEX, f"{trailing_zeros}({left}, i1 true)")
        left.set(left & left - 1)


def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    """Repeat the body of a `for` in the kernel as `while` does."""
    body, after = new_name(), new_name()
    emit(f"br {condition()}, label %{body}, label %{after}\n{body}:")
    yield
    emit(f"br {condition()}, label %{body}, label %{after}\n{after}:")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Run the body of a `for` in the kernel only if a single bool is true."""
    body, after = new_name(), new_name()
    emit(f"br {condition}, label %{body}, label %{after}\n{body}:")
    yield
    emit(f"br label %{after}\n{after}:")


def call_c(address: Value, *arguments: Operand) -> Value:
    """Call a C function of integers and addresses. Of a narrower result, the high bits are junk."""
    function = compute(INDEX, f"inttoptr {address} to ptr").name
    return compute(INDEX, f"call i64 {function}({', '.join(str(index(a)) for a in arguments)})")
