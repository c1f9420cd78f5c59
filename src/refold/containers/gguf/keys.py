"""Metadata as plain values: the keys that every GGUF has, and the types that llama.cpp expects."""

import json
import math
import struct
from dataclasses import dataclass
from typing import Any

from refold.basics.errors import RefoldError
from refold.containers.documents import Document, read_json
from refold.containers.gguf.values import Kind, Metadata, Value, scalar
from refold.storage.blob import Blob

ARCHITECTURE, TYPE, NAME = "general.architecture", "general.type", "general.name"
FILE_TYPE = "general.file_type"

# The ends of the keys that llama.cpp reads as F32. It refuses a whole number in their place.
_REAL = (
    *("epsilon", "freq_base", "freq_base_swa", "factor", "scale", "softcapping"),
    *("beta_fast", "beta_slow", "temp", "top_p", "min_p"),
)
_WIDE = ("layer_multipliers", "head_offsets", "head_vocab_sizes")  # and those read as U64


@dataclass(frozen=True)
class Section:
    """The keys that start with an architecture's name."""

    metadata: Metadata
    name: str

    def get(self, key: str, default: Any = None) -> Any:
        return scalar(self.metadata, f"{self.name}.{key}", default)

    def number(self, key: str, default: Any = None) -> Any:
        value = self.get(key)
        if value is None:
            return default
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise RefoldError(
                f"The GGUF's {self.name}.{key} is {value!r:.60}, which cannot be right. "
                f"Correct it with --set {self.name}.{key}=N."
            )
        return value


def make_value(key: str, plain: Any, like: Value | None = None) -> Value:
    """Return a value of the kind of `like`, or else of the kind that llama.cpp expects here."""
    try:
        if isinstance(plain, list):
            items = like.items if like else None
            kind = items[0] if items else _kind(key, next(iter(plain), ""), Kind.I32)
            return Value.array(kind, [_fitting(kind, item) for item in plain])
        kind = like.kind if like and not like.items else _kind(key, plain, Kind.U32)
        return Value.of(kind, _fitting(kind, plain))
    except (struct.error, OverflowError, TypeError, KeyError, ValueError):
        raise RefoldError(f"A GGUF's {key} cannot be {plain!r:.60}.") from None


def _kind(key: str, plain: Any, whole: Kind) -> Kind:
    if type(plain) is int:
        return Kind.F32 if key.endswith(_REAL) else Kind.U64 if key.endswith(_WIDE) else whole
    return {bool: Kind.BOOL, float: Kind.F32, str: Kind.STRING}[type(plain)]


def _fitting(kind: Kind, plain: Any) -> Any:
    if kind == Kind.STRING:
        return plain if isinstance(plain, str) else json.dumps(plain)
    real = kind in (Kind.F32, Kind.F64)
    if type(plain) not in ((bool,) if kind == Kind.BOOL else (int, float) if real else (int,)):
        raise TypeError(plain)
    return plain


def all_typed(plain: Document, prefix: str = "") -> Metadata:
    """Return plain values as GGUF's typed ones, without those that are None."""
    return {prefix + key: make_value(prefix + key, v) for key, v in plain.items() if v is not None}


def as_json(document: Document) -> str | None:
    """Return a document as text for one of refold's own keys; None if it is empty."""
    return json.dumps(document, sort_keys=True) if document else None


def from_json(metadata: Metadata, key: str) -> Document:
    return read_json(Blob.holding(str(scalar(metadata, key, "{}")).encode(), f"The GGUF's {key}"))
