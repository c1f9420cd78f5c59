"""The function that is being traced, as lines of LLVM's assembly language."""

from __future__ import annotations

from contextvars import ContextVar
from itertools import count
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Type(NamedTuple):
    """A single number, or `width` lanes of them."""

    element: str  # LLVM's name
    bits: int  # of one element
    width: int = 0

    def __str__(self) -> str:
        return f"<{self.width} x {self.element}>" if self.width else self.element

    @property
    def suffix(self) -> str:
        """How the names of LLVM's own functions end for this type."""
        element = "f32" if self.element == "float" else self.element
        return f"v{self.width}{element}" if self.width else element

    def lanes(self, width: int) -> Type:
        """Return the type with so many lanes, or with 0 a single number."""
        return Type(self.element, self.bits, width)


def integer(bits: int) -> Type:
    return Type(f"i{bits}", bits)


FLOAT = Type("float", 32)
BOOL, BYTE, SHORT, INT, INDEX = map(integer, (1, 8, 16, 32, 64))


class Processor(NamedTuple):
    """A processor to compile for, in LLVM's terms."""

    name: str
    features: str = ""

    @property
    def permute_width(self) -> int:
        """How many floats one instruction can rearrange by run-time indices, or 0."""
        return 16 if self._has("avx512f") else 8 if self._has("avx2") else 0

    @property
    def rounds(self) -> bool:
        """Whether one instruction rounds floats to whole numbers."""
        return self._has("sse4.1") or self._has("neon")

    def _has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"


class Trace:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.tables: list[NDArray[Any]] = []  # which the code points into, so they must outlive it
        self.entry: list[str] = []  # lines that run once, before all others
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.numbers = count()

    def source(self) -> str:
        """Return the whole module, whose function is called `kernel`."""
        head = "define void @kernel(ptr %arguments, ptr %results, ptr %tables) nounwind {"
        body = [*self.entry, *self.lines, "ret void"]
        return "\n".join([*self.declarations.values(), head, *body, "}"])


current: ContextVar[Trace] = ContextVar("trace")


def processor() -> Processor:
    """Return what the kernel is being traced for."""
    return current.get().processor


def new_name() -> str:
    return f"n{next(current.get().numbers)}"


def emit(line: str) -> None:
    current.get().lines.append(line)


def emit_result(instruction: str) -> str:
    """Add an instruction, and return the name of its result."""
    name = f"%{new_name()}"
    emit(f"{name} = {instruction}")
    return name


def reserve_stack(kind: Type, count: int = 1) -> str:
    """Return the address of room that lasts as long as the call, even if a loop asks for it."""
    name = f"%{new_name()}"
    current.get().entry.append(f"{name} = alloca {kind}, i32 {count}, align 64")
    return name


def add_table(numbers: NDArray[Any]) -> str:
    """Return the address of an array. Each call passes it in, so that the code holds none."""
    trace, name = current.get(), f"%{new_name()}"
    trace.entry.append(f"{name}.place = getelementptr ptr, ptr %tables, i64 {len(trace.tables)}")
    trace.entry.append(f"{name} = load ptr, ptr {name}.place")
    trace.tables.append(numbers)
    return name


def declare(function: str, result: Type | str, *parameters: Type | str) -> str:
    """Return how a call to one of LLVM's own functions starts."""
    callee = f"{result} @llvm.{function}"
    current.get().declarations[function] = f"declare {callee}({', '.join(map(str, parameters))})"
    return f"call {callee}"
