"""A layout's config keys, each with the facts that it states. A key has no direction."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from refold.model.config import ABSENT, Config, Facts, lookup


@dataclass(frozen=True)
class ConfigKey:
    """A stored key, and the facts that it states.

    Facts may be dotted. One that starts with `_` is only for later rows to see.
    """

    fact: str | None = None  # a family that lacks this fact skips the row
    kind: type | None = None  # of the stored value, where the layout is typed
    default: Any = ABSENT  # the stored value that the layout's code assumes without the key
    required: bool = False
    older: tuple[str, ...] = ()  # other names of the key, which are only read
    # Where the stored value is not the fact itself. `decode` also sees the facts of earlier rows.
    encode: Callable[[Facts], Any] | None = None
    decode: Callable[[Any, Facts], Config] | None = None
    nullable: bool = False  # a stored null is a value, and not the absence of the key

    def value(self, facts: Facts) -> Any:
        """Return the value to store, or ABSENT."""
        value = self.encode(facts) if self.encode else lookup(facts, str(self.fact), ABSENT)
        convertible = self.kind in (float, bool) and isinstance(value, int | float)
        return self.kind(value) if self.kind and convertible else value

    def facts(self, value: Any, earlier: Facts) -> Config:
        if self.decode:
            return self.decode(value, earlier)
        return {self.fact: value} if self.fact else {}


# A plain string is a fact that is stored as it is. None removes one of a layout's usual keys.
Keys = Mapping[str, ConfigKey | str | None]


def int_key(fact: str, default: Any = ABSENT, *, required: bool = False) -> ConfigKey:
    return ConfigKey(fact, int, default, required)


def float_key(fact: str, default: Any = ABSENT, *, older: tuple[str, ...] = ()) -> ConfigKey:
    return ConfigKey(fact, float, default, older=older)


def bool_key(fact: str, default: Any = ABSENT) -> ConfigKey:
    return ConfigKey(fact, bool, default)


def zero_is(meaning: Any, key: ConfigKey) -> ConfigKey:
    """Make 0, and the absence of the key, stand for `meaning`."""
    fact = str(key.fact)
    return replace(key, default=0, decode=lambda value, _: {fact: value or meaning})


def coded(fact: str, meanings: Mapping[Any, Any], default: Any = ABSENT) -> ConfigKey:
    """Return a key that stores a code for each value of a fact."""
    codes = {meaning: code for code, meaning in meanings.items()}
    return ConfigKey(
        fact,
        type(next(iter(meanings))),
        default,
        encode=lambda facts: codes.get(lookup(facts, fact), ABSENT),
        decode=lambda code, _: {fact: meanings.get(code, code)},
    )


def computed(formula: Any, kind: type = int) -> ConfigKey:
    """Return a key that follows from the others. Reading only checks it against them."""
    return ConfigKey(kind=kind, encode=formula if callable(formula) else lambda _: formula)


def written(formula: Any) -> ConfigKey:
    """Return a key that is written, from a value or a formula, and ignored when it is read."""
    return replace(computed(formula), kind=None, decode=lambda *_: {})


def only_read(key: ConfigKey | str) -> ConfigKey:
    """Return a key that is obeyed when it is found, and never written."""
    return replace(ConfigKey(key) if isinstance(key, str) else key, encode=lambda _: ABSENT)


def as_keys(keys: Keys) -> dict[str, ConfigKey]:
    return {name: ConfigKey(k) if isinstance(k, str) else k for name, k in keys.items() if k}
