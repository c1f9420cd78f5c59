"""A GGUF's metadata as JSON that gives back the same bytes."""

import base64
import math
import struct
from typing import Any

import numpy as np

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.containers.gguf.values import Cursor, Kind, Metadata, Value
from refold.storage.blob import Blob

_KINDS = {kind.name.lower(): kind for kind in Kind}
_PYTHON_TYPES: dict[Kind, set[type]] = {
    **{kind: {int} for kind in Kind},
    Kind.F32: {int, float},
    Kind.F64: {int, float},
    Kind.BOOL: {bool},
    Kind.STRING: {str},
}


def to_document(metadata: Metadata) -> Document:
    return {key: _entry(value) for key, value in metadata.items()}


def from_document(document: Document, file: str) -> Metadata:
    metadata = {}
    for key, entry in document.items():
        if (value := _value(entry)) is None:
            raise RefoldError(
                f"{file}: {key:.200} needs a GGUF type and a value of that type, "
                'as in {"type": "u32", "value": 8}.'
            )
        metadata[key] = value
    return metadata


def _entry(value: Value) -> Document:
    """Return a value as JSON, or as its stored bytes where JSON cannot spell it, such as a NaN."""
    kind, plain = value.items[0] if value.items else value.kind, value.plain
    entry = {"type": kind.name.lower(), "value": plain}
    floats = (plain if value.items else [plain]) if kind in (Kind.F32, Kind.F64) else []
    if all(map(math.isfinite, floats)) and _value(entry) == value:
        return entry
    return {"type": value.kind.name.lower(), "base64": base64.b64encode(value.encoded).decode()}


def _value(entry: Any) -> Value | None:
    try:
        match entry:
            case {"type": str(name), "value": plain} if name in _KINDS:
                return _from_plain(_KINDS[name], plain)
            case {"type": str(name), "base64": str(text)} if name in _KINDS:
                return _from_bytes(_KINDS[name], base64.b64decode(text, validate=True))
    except (struct.error, ArithmeticError, ValueError, RefoldError):
        pass
    return None


def _from_plain(kind: Kind, plain: Any) -> Value | None:
    is_array = isinstance(plain, list)
    types = set(map(type, plain if is_array else [plain]))
    if kind == Kind.ARRAY or not types <= _PYTHON_TYPES[kind]:
        return None
    with np.errstate(over="raise"):
        return Value.array(kind, plain) if is_array else Value.of(kind, plain)


def _from_bytes(kind: Kind, encoded: bytes) -> Value | None:
    value = Cursor(Blob.holding(struct.pack("<I", kind) + encoded)).value()
    return value if value.encoded == encoded else None
