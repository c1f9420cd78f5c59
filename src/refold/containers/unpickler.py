"""Reads a pickle as data. Nothing is imported, and nothing that the pickle names is called.

A global becomes a `Symbol` and a call becomes an `Instance`, unless the caller gives a builder of
its own for that exact name.
"""

import pickletools
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

from refold import limits
from refold.errors import RefoldError
from refold.storage.blob import Blob


@dataclass(frozen=True)
class Symbol:
    name: str  # module and qualified name, joined by a dot


@dataclass(eq=False, repr=False)
class Instance:
    """What calling `name` on `arguments`, then setting `state` and `items`, would have made."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None
    items: Any = None


Builders = Mapping[str, Callable[..., Any]]

_PLAIN_BUILDERS: Builders = {
    "collections.OrderedDict": lambda pairs=(): {_key(key): value for key, value in pairs},
    "collections.defaultdict": lambda factory=None: {},
    "builtins.set": lambda items=(): list(items),
    "builtins.frozenset": lambda items=(): list(items),
    "_codecs.encode": lambda text, encoding: text.encode("latin-1"),
}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("BYTEARRAY8", "UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "NONE"),
}
_FRESH: Mapping[str, Callable[[], Any]] = {
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
    "EMPTY_SET": list,
}
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def unpickle(
    blob: Blob,
    *,
    builders: Builders | None = None,
    inert: Container[str] | None = (),
    persistent: Callable[[Any], Any] | None = None,
) -> tuple[Any, int]:
    """The value of the pickle at the start of `blob`, and its length in bytes.

    `inert` lists the globals that are allowed besides those of `builders`; None allows any.
    """
    stream = _Bounded(blob)
    machine = _Machine(blob.name, {**_PLAIN_BUILDERS, **(builders or {})}, inert, persistent)
    try:
        for step, (opcode, argument, _) in enumerate(pickletools.genops(cast(BinaryIO, stream))):
            if step > limits.PICKLE_STEPS:
                raise RefoldError(f"{blob.name}: its pickle is over the limit of steps.")
            machine.step(opcode.name, argument)
        return machine.stack.pop(), stream.position
    except _DAMAGE as error:
        raise RefoldError(
            f"{blob.name}: its pickle is truncated or damaged near byte {stream.position}."
        ) from error


class _Bounded:
    """A stream that never allocates more than the file holds, whatever length a pickle claims."""

    def __init__(self, blob: Blob) -> None:
        self.stream, self.position = blob.stream(), 0
        self.end = min(blob.size, limits.HEADER_BYTES)

    def read(self, count: int) -> bytes:
        if self.position + count > self.end:
            raise ValueError("past the end")
        self.position += count
        return self.stream.read(count)

    def readline(self) -> bytes:
        line = self.stream.readline(min(4096, self.end - self.position))
        self.position += len(line)
        return line


def _key(key: Any) -> Any:
    # Hashing a deeply nested tuple would overflow the C stack.
    if isinstance(key, tuple) and any(isinstance(item, tuple) for item in key):
        return Instance("builtins.tuple", key)
    return key


class _Machine:
    def __init__(
        self,
        name: str,
        builders: Builders,
        inert: Container[str] | None,
        persistent: Callable[[Any], Any] | None,
    ) -> None:
        self.name, self.builders, self.inert, self.persistent = name, builders, inert, persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        if opcode in _LITERALS:
            stack.append(argument)
            return
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self.memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self.memo[argument])
            case "MEMOIZE":
                self.memo[len(self.memo)] = stack[-1]
            case "MARK":
                self.marks.append(len(stack))
                if len(self.marks) > limits.NESTING * 4:
                    raise RefoldError(f"{self.name}: its pickle is nested too deeply.")
            case "TUPLE":
                stack.append(tuple(self._marked()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._top(int(opcode[-1]))))
            case "REDUCE" | "NEWOBJ":
                stack.append(self._call(*self._top(2)))
            case "NEWOBJ_EX":
                stack.append(self._call(*self._top(3)[:2]))
            case "BINPERSID" if self.persistent:
                stack.append(self.persistent(stack.pop()))
            case "GLOBAL":
                stack.append(self._symbol(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(self._symbol(*self._top(2)))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Instance):
                    stack[-1].state = state
            case _:
                self._collection_step(opcode)

    def _collection_step(self, opcode: str) -> None:
        match opcode:
            case "SETITEM" | "SETITEMS" | "DICT":
                flat = self._top(2) if opcode == "SETITEM" else self._marked()
                if opcode == "DICT":
                    self.stack.append({})
                self._target(dict).update(zip(map(_key, flat[::2]), flat[1::2], strict=True))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._top(1) if opcode == "APPEND" else self._marked()
                self._target(list).extend(items)
            case "LIST" | "FROZENSET":
                self.stack.append(self._marked())
            case "POP":
                self.stack.pop()
            case "POP_MARK":
                self._marked()
            case "DUP":
                self.stack.append(self.stack[-1])
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                self.stack.append(_FRESH[opcode]())

    def _target(self, kind: type) -> Any:
        target = self.stack[-1]
        if not isinstance(target, Instance):
            return target
        if target.items is None:
            target.items = kind()
        return target.items

    def _top(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        start = self.marks.pop()
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def _symbol(self, module: str, attribute: str) -> Symbol:
        name = ".".join(("builtins" if module == "__builtin__" else module, attribute))
        if self.inert is not None and name not in self.inert and name not in self.builders:
            raise RefoldError(
                f"{self.name}: its pickle asks for {name[:200]}, which is code, not weights. "
                "refold never runs pickled code. Save only the state dict and try again."
            )
        return Symbol(name)

    def _call(self, callee: Symbol | Instance, arguments: tuple[Any, ...]) -> Any:
        if not isinstance(arguments, tuple):
            raise TypeError("arguments are not a tuple")
        if isinstance(callee, Symbol) and callee.name in self.builders:
            return self.builders[callee.name](*arguments)
        return Instance(callee.name, arguments)
