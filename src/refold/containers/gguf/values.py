"""Metadata values. Each keeps its stored bytes, so it is copied exactly and decoded only on use."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import islice
from typing import Any

import numpy as np

from refold.basics import limits
from refold.basics.errors import RefoldError
from refold.storage.blob import Blob


class Kind(IntEnum):
    U8 = 0
    I8 = 1
    U16 = 2
    I16 = 3
    U32 = 4
    I32 = 5
    F32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    U64 = 10
    I64 = 11
    F64 = 12


_FORMATS = {
    kind: f"<{code}" for kind, code in zip(Kind, "BbHhIif?--Qqd", strict=True) if code != "-"
}
_LENGTH = struct.Struct("<Q")
_FIRST_READ = 2**16
_BATCH_ITEMS = 2**12  # half a million merges at once would take 150 MB
_MOST_INNER_ARRAYS = 2**18


@dataclass(frozen=True, slots=True)
class Value:
    kind: Kind
    encoded: bytes = field(repr=False)

    @staticmethod
    def of(kind: Kind, plain: Any) -> Value:
        """Return a number, a truth value or a string.

        It raises struct.error if `kind` cannot hold it.
        """
        if kind == Kind.STRING:
            return Value(kind, encode_string(plain))
        return Value(kind, struct.pack(_FORMATS[kind], plain))

    @staticmethod
    def array(kind: Kind, items: Iterable[Any]) -> Value:
        """Return an array of numbers, truth values or strings."""
        remaining, parts, count = iter(items), [], 0
        while batch := list(islice(remaining, _BATCH_ITEMS)):
            count += len(batch)
            if kind == Kind.STRING:
                texts = list(map(str.encode, batch))
                pieces = [b""] * (2 * len(texts))
                pieces[::2], pieces[1::2] = map(_LENGTH.pack, map(len, texts)), texts
                parts.append(b"".join(pieces))
            else:
                parts.append(np.array(batch, _FORMATS[kind]).tobytes())
        return Value(Kind.ARRAY, b"".join([struct.pack("<IQ", kind, count), *parts]))

    @property
    def plain(self) -> Any:
        """As a Python value. An F32 on its own gives the shortest decimal that stands for it."""
        plain = Cursor(Blob.holding(self.encoded), self.encoded).decode(self.kind)
        return float(str(np.float32(plain))) if self.kind == Kind.F32 else plain

    @property
    def items(self) -> tuple[Kind, int] | None:
        """The kind and the number of an array's items."""
        if self.kind != Kind.ARRAY:
            return None
        kind, count = struct.unpack_from("<IQ", self.encoded)
        return Kind(kind), count


Metadata = dict[str, Value]


def encode_string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return _LENGTH.pack(len(data)) + data


def scalar(metadata: Metadata, key: str, default: Any = None) -> Any:
    """Return the plain value of a key, or `default` if it is absent or an array."""
    value = metadata.get(key)
    return default if value is None or value.kind == Kind.ARRAY else value.plain


class Cursor:
    """Walks a header whose length is not known until its end."""

    def __init__(self, blob: Blob, start: bytes = b"") -> None:
        self.blob, self.data, self.position = blob, start, 0

    def damaged(self, cause: str) -> RefoldError:
        return RefoldError(f"{self.blob.name}: damaged, {cause}. Download or copy it again.")

    def take(self, size: int) -> bytes:
        self._skip(size)
        return self.data[self.position - size : self.position]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def name(self) -> str:
        try:
            return self.take(*self.unpack("<Q")).decode()
        except UnicodeDecodeError:
            raise self.damaged("a name in its header is not text") from None

    def value(self) -> Value:
        kind, start = self._kind(), self.position
        self._skip_values(kind, 1, 0)
        return Value(kind, self.data[start : self.position])

    def decode(self, kind: Kind) -> Any:
        """Return one value that `value` has already checked."""
        if kind == Kind.STRING:
            return self._strings(1)[0]
        if kind != Kind.ARRAY:
            return self.unpack(_FORMATS[kind])[0]
        kind, (count,) = self._kind(), self.unpack("<Q")
        if kind == Kind.STRING:
            return self._strings(count)
        if kind == Kind.ARRAY:
            return [self.decode(kind) for _ in range(count)]
        dtype = np.dtype(_FORMATS[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def require(self, size: int) -> None:
        """Make sure that `size` more bytes are at hand."""
        end, have = self.position + size, len(self.data)
        if end <= have:
            return
        if end > self.blob.size:
            raise self.damaged(f"its header is cut short at {self.blob.size:,} bytes")
        if end > limits.HEADER_BYTES:
            raise self.damaged(f"or its header is over the limit of {limits.HEADER_BYTES:,} bytes")
        stop = min(max(end, 2 * have, _FIRST_READ), self.blob.size)
        self.data += self.blob.read(have, stop - have)

    def _skip(self, size: int) -> None:
        self.require(size)
        self.position += size

    def _kind(self) -> Kind:
        (number,) = self.unpack("<I")
        if number >= len(Kind):
            raise self.damaged(f"its metadata has the unknown type {number}")
        return Kind(number)

    def _skip_values(self, kind: Kind, count: int, depth: int) -> None:
        if kind == Kind.STRING:
            self._skip_strings(count)
        elif kind != Kind.ARRAY:
            self._skip(count * struct.calcsize(_FORMATS[kind]))
        elif depth == limits.NESTING or count > _MOST_INNER_ARRAYS:
            raise self.damaged("its metadata has arrays nested beyond all reason")
        else:
            for _ in range(count):
                self._skip_values(self._kind(), self.unpack("<Q")[0], depth + 1)

    def _skip_strings(self, count: int) -> None:
        """Move past `count` strings.

        A vocabulary has most of a million, so the loop leaves the bounds to `unpack_from`.
        """
        length, remaining = _LENGTH.unpack_from, count
        while remaining:
            self.require(8 * remaining)
            data, position, done = self.data, self.position, 0
            try:
                for done in range(remaining):  # noqa: B007
                    position += 8 + length(data, position)[0]
                done = remaining
            except (struct.error, OverflowError):
                pass
            self._skip(position - self.position)
            remaining -= done

    def _strings(self, count: int) -> list[str]:
        length, data, position = _LENGTH.unpack_from, self.data, self.position
        strings = []
        for _ in range(count):
            start = position + 8
            position = start + length(data, position)[0]
            strings.append(data[start:position].decode(errors="replace"))
        self.position = position
        return strings
