"""Reads a pickle as data. Nothing is imported, and nothing that the pickle names is called.

A global becomes a `Symbol` and a call becomes an `Instance`, unless the caller gives a builder of
its own for that exact name.
"""

import pickle
import pickletools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from refold.basics import limits
from refold.basics.errors import RefoldError
from refold.storage.blob import Blob


class ForeignClassError(RefoldError):
    """A pickle names a class or a function that its reader does not expect."""


@dataclass(frozen=True)
class Symbol:
    name: str  # module and qualified name, joined by a dot


@dataclass(eq=False, repr=False, slots=True)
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
_LITERALS = (
    "INT BININT BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING BINBYTES "
    "SHORT_BINBYTES BINBYTES8 BYTEARRAY8 UNICODE SHORT_BINUNICODE BINUNICODE BINUNICODE8"
)
_OPCODES: dict[str, tuple[bytes, Callable[[Any], Any] | None]] = {
    opcode.name: (opcode.code.encode("latin-1"), opcode.arg.reader if opcode.arg else None)
    for opcode in pickletools.opcodes
}
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def unpickle(
    blob: Blob,
    *,
    builders: Builders | None = None,
    inert: Container[str] | None = (),
    persistent: Callable[[Any], Any] | None = None,
) -> tuple[Any, int]:
    """Return the value of the pickle at the start of `blob`, and its length in bytes.

    `inert` lists the globals that are allowed besides those of `builders`; None allows any.
    """
    machine = _Machine(blob, {**_PLAIN_BUILDERS, **(builders or {})}, inert, persistent)
    try:
        return machine.run(), machine.stream.tell()
    except _DAMAGE as error:
        if machine.stream.tell() >= limits.HEADER_BYTES:
            raise RefoldError(
                f"{blob.name}: its pickle is over the limit of {limits.HEADER_BYTES:,} bytes."
            ) from error
        raise RefoldError(
            f"{blob.name}: its pickle is truncated or damaged near byte {machine.stream.tell()}."
        ) from error


def _key(key: Any) -> Any:
    # Hashing a deeply nested tuple would overflow the C stack.
    if isinstance(key, tuple) and any(isinstance(item, tuple) for item in key):
        return Instance("builtins.tuple", key)
    return key


class _Machine:
    def __init__(
        self,
        blob: Blob,
        builders: Builders,
        inert: Container[str] | None,
        persistent: Callable[[Any], Any] | None,
    ) -> None:
        self.blob = blob.part(0, min(blob.size, limits.HEADER_BYTES))
        self.stream = self.blob.stream()
        self.builders, self.inert, self.persistent = builders, inert, persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def run(self) -> Any:
        """Run the pickle and return its value.

        The opcodes that make up nearly all of a large pickle skip the general dispatch.
        """
        read, stack, memo, actions = self.stream.read, self.stack, self.memo, self._actions()
        while (code := read(1)) != pickle.STOP:
            if code == pickle.BINGET:
                stack.append(memo[read(1)[0]])
            elif code == pickle.MEMOIZE:
                memo[len(memo)] = stack[-1]
            elif code == pickle.BININT1:
                stack.append(read(1)[0])
            else:
                action, argument = actions[code]
                if argument:
                    action(argument(self))
                else:
                    action()
        return stack.pop()

    def read(self, count: int) -> bytes:
        """Read bytes for pickletools, and never allocate more than the file holds."""
        return self.stream.read(min(count, self.blob.size))

    def readline(self) -> bytes:
        return self.stream.readline(4096)

    def _actions(self) -> dict[bytes, tuple[Callable[..., Any], Callable[[Any], Any] | None]]:
        """Return, for each opcode, what it does and how its argument is read."""
        stack, memo, top, marked = self.stack, self.memo, self._top, self._pop_to_mark
        push = stack.append
        by_names: dict[str, Callable[..., Any]] = {
            _LITERALS: push,
            "NONE": lambda: push(None),
            "NEWTRUE": lambda: push(True),
            "NEWFALSE": lambda: push(False),
            "EMPTY_TUPLE": lambda: push(()),
            "EMPTY_LIST EMPTY_SET": lambda: push([]),
            "EMPTY_DICT": lambda: push({}),
            "PUT BINPUT LONG_BINPUT": lambda key: memo.__setitem__(key, stack[-1]),
            "GET LONG_BINGET": lambda key: push(memo[key]),
            "MARK": self._mark,
            "TUPLE": lambda: push(tuple(marked())),
            "TUPLE1": lambda: push(top(1)),
            "TUPLE2": lambda: push(top(2)),
            "TUPLE3": lambda: push(top(3)),
            "LIST FROZENSET": lambda: push(marked()),
            "DICT": lambda: push(dict(_pairs(marked()))),
            "APPEND": lambda: self._append(top(1)),
            "APPENDS ADDITEMS": lambda: self._append(marked()),
            "SETITEM": lambda: self._set(top(2)),
            "SETITEMS": lambda: self._set(marked()),
            "GLOBAL": lambda names: push(self._symbol(*names.split(" ", 1))),
            "STACK_GLOBAL": lambda: push(self._symbol(*top(2))),
            "REDUCE NEWOBJ": lambda: push(self._call(*top(2))),
            "NEWOBJ_EX": lambda: push(self._call(*top(3)[:2])),
            "BUILD": self._build,
            "BINPERSID": lambda: push(cast(Any, self.persistent)(stack.pop())),
            "POP": stack.pop,
            "POP_MARK": marked,
            "DUP": lambda: push(stack[-1]),
            "PROTO FRAME": lambda _: None,
        }
        return {
            _OPCODES[name][0]: (action, _OPCODES[name][1])
            for names, action in by_names.items()
            for name in names.split()
        }

    def _mark(self) -> None:
        self.marks.append(len(self.stack))
        if len(self.marks) > limits.NESTING * 4:
            raise RefoldError(f"{self.blob.name}: its pickle is nested too deeply.")

    def _pop_to_mark(self) -> list[Any]:
        start = self.marks.pop()
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def _top(self, count: int) -> tuple[Any, ...]:
        if len(self.stack) < count:
            raise IndexError("the stack is empty")
        items = tuple(self.stack[-count:])
        del self.stack[-count:]
        return items

    def _append(self, items: Sequence[Any]) -> None:
        self._collection(list).extend(items)

    def _set(self, flat: Sequence[Any]) -> None:
        self._collection(dict).update(_pairs(flat))

    def _collection(self, kind: type) -> Any:
        target = self.stack[-1]
        if not isinstance(target, Instance):
            return target
        if target.items is None:
            target.items = kind()
        return target.items

    def _build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Instance):
            self.stack[-1].state = state

    def _symbol(self, module: str, attribute: str) -> Symbol:
        name = ".".join(("builtins" if module == "__builtin__" else module, attribute))
        if self.inert is not None and name not in self.inert and name not in self.builders:
            raise ForeignClassError(
                f"{self.blob.name}: its pickle asks for {name[:200]}, which is code, not weights. "
                "refold never runs pickled code. Save only the state dict and try again."
            )
        return Symbol(name)

    def _call(self, callee: Symbol | Instance, arguments: tuple[Any, ...]) -> Any:
        if not isinstance(arguments, tuple):
            raise TypeError("arguments are not a tuple")
        if isinstance(callee, Symbol) and callee.name in self.builders:
            return self.builders[callee.name](*arguments)
        return Instance(callee.name, arguments)


def _pairs(flat: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(map(_key, flat[::2]), flat[1::2], strict=True)
