"""A layout's config keys against the model's facts: one table, with no direction."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from refold.basics.errors import RefoldError, listed
from refold.containers.documents import Document
from refold.model.config import ABSENT, Config, lookup, updated
from refold.model.facts import differences
from refold.model.family import Family
from refold.model.model import Model

_IDENTITY = ("architectures", "auto_map", "model_type", "quantization_config")
Facts = Mapping[str, Any]


@dataclass(frozen=True)
class ConfigKey:
    """One row: a stored key, and the facts that it states.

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


def whole(fact: str, default: Any = ABSENT, *, required: bool = False) -> ConfigKey:
    return ConfigKey(fact, int, default, required)


def real(fact: str, default: Any = ABSENT, *, older: tuple[str, ...] = ()) -> ConfigKey:
    return ConfigKey(fact, float, default, older=older)


def flag(fact: str, default: Any = ABSENT) -> ConfigKey:
    return ConfigKey(fact, bool, default)


def zero_is(meaning: Any, key: ConfigKey) -> ConfigKey:
    """Make 0, and the absence of the key, stand for `meaning`."""
    fact = str(key.fact)
    return replace(key, default=0, decode=lambda value, _: {fact: value or meaning})


def coded(fact: str, meanings: Mapping[Any, Any], default: Any = ABSENT) -> ConfigKey:
    """A key that stores a code for each value of a fact."""
    codes = {meaning: code for code, meaning in meanings.items()}
    return ConfigKey(
        fact,
        type(next(iter(meanings))),
        default,
        encode=lambda facts: codes.get(lookup(facts, fact), ABSENT),
        decode=lambda code, _: {fact: meanings.get(code, code)},
    )


def computed(formula: Callable[[Facts], Any] | float | str, kind: type = int) -> ConfigKey:
    """A key that follows from the others. It is not read, but `contradicted` checks it."""
    return ConfigKey(kind=kind, encode=formula if callable(formula) else lambda _: formula)


def written(formula: Callable[[Facts], Any] | float | str) -> ConfigKey:
    """A key that is written, and means nothing when it is read."""
    return replace(computed(formula), kind=None, decode=lambda *_: {})


def only_read(key: ConfigKey | str) -> ConfigKey:
    """A key that is obeyed when it is found, and never written."""
    return replace(ConfigKey(key) if isinstance(key, str) else key, encode=lambda _: ABSENT)


Keys = Mapping[str, ConfigKey | str]  # a plain string is a fact stored as it is


@dataclass(frozen=True)
class ConfigMap:
    """Keys on either side may be dotted."""

    keys: Keys = field(default_factory=dict)
    required: tuple[str, ...] = ()  # keys of the layout that have no default
    defaults: Facts = field(default_factory=dict)  # facts when a key is absent or null
    implied: Facts = field(default_factory=dict)  # facts that its code fixes, or formulas for them
    derived: tuple[str, ...] = ()  # facts that its code works out, whatever the config says
    constants: Facts = field(default_factory=dict)  # written, and never read
    carries_others: bool = False  # other keys mean what they mean to transformers
    guesses: Facts = field(default_factory=dict)  # for facts that no key states; or formulas
    foreign: tuple[str, ...] = ()  # keys that only a model of another architecture has

    @property
    def rows(self) -> dict[str, ConfigKey]:
        return {key: ConfigKey(r) if isinstance(r, str) else r for key, r in self.keys.items()}

    @property
    def names(self) -> set[str]:
        return {name for key, row in self.rows.items() for name in (key, *row.older)}

    def of(self, family: Family) -> ConfigMap:
        """Return it without the rows whose facts this family lacks."""
        known = {None, *family.known_facts}
        rows = self.rows.items()
        return replace(
            self, keys={k: r for k, r in rows if (r.fact and r.fact.partition(".")[0]) in known}
        )

    def read(
        self, native: Document, where: str, usual: Facts | None = None, prefix: str = ""
    ) -> Config:
        """Return the facts that a config states.

        Formulas see `usual` for those that it does not. `--set` knows its keys after `prefix`.
        """
        rows = self.rows
        required = (*self.required, *(key for key, row in rows.items() if row.required))
        if missing := [key for key in required if _stored(native, key, rows.get(key)) is None]:
            remedy = f" Give it with --set {prefix}{missing[0]}=N." if prefix else ""
            raise RefoldError(f"{where} lacks {listed(prefix + key for key in missing)}.{remedy}")
        if foreign := [key for key in self.foreign if native.get(key) not in (None, -1, 0)]:
            raise RefoldError(f"{where} has {foreign[0]}, so this is not a plain dense model.")
        own = {k.partition(".")[0] for k in (*rows, *self.constants, *self.derived, *_IDENTITY)}
        others = {k: v for k, v in native.items() if self.carries_others and k not in own}
        if "quantization_config" in native:
            others["quantization_config"] = native["quantization_config"]
        found: Config = {}
        seen = ChainMap(found, others, dict(self.defaults), dict(usual or {}))
        try:
            for key, row in rows.items():
                value = _checked(_stored(native, key, row), row, where, prefix + key)
                if value is None and not (row.nullable and key in native):
                    value = row.default
                if value is not ABSENT:
                    found |= row.facts(value, seen)
            implied = {k: v(seen) if callable(v) else v for k, v in self.implied.items()}
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise RefoldError(
                f"{where}: its values do not fit together ({error!r:.80})."
            ) from error
        stated = updated(others, {k: v for k, v in found.items() if not k.startswith("_")})
        absent = {k: v for k, v in self.defaults.items() if lookup(stated, k) is None}
        return updated(stated, {**absent, **implied})

    def guessed(self, stated: Facts) -> Config:
        """Return the guesses that suit these facts."""
        found = {key: v(stated) if callable(v) else v for key, v in self.guesses.items()}
        return {key: value for key, value in found.items() if value is not ABSENT}

    def values(self, facts: Facts) -> Document:
        """Return the value of each key, under its dotted name."""
        found = {key: row.value(facts) for key, row in self.rows.items()}
        return {key: value for key, value in found.items() if value is not ABSENT}

    def write(self, model: Model) -> Document:
        others: Config = {}
        if self.carries_others:
            # The layout's defaults may differ from the family's, so every fact is spelled out.
            spelled = (*model.known_family.defaults, "num_key_value_heads", "head_dim")
            facts = {key: model.facts[key] for key in spelled if key in model.facts}
            own = {*(row.fact for row in self.rows.values()), *self.implied, *self.derived}
            own.update(_IDENTITY)
            others = {k: v for k, v in (model.config | facts).items() if k not in own}
        return updated({**self.constants, **others}, self.values(model.facts))

    def contradicted(self, native: Document, facts: Facts) -> Iterator[str]:
        """Yield the computed keys that hold other values than these facts give."""
        for key, row in self.rows.items():
            stored = None if row.fact or row.decode else _stored(native, key, row)
            if stored is not None and any(differences({key: stored}, {key: row.value(facts)})):
                yield key


def _stored(native: Document, key: str, row: ConfigKey | None) -> Any:
    values = (native.get(name, lookup(native, name)) for name in (key, *(row.older if row else ())))
    return next((value for value in values if value is not None), None)


def _checked(value: Any, row: ConfigKey, where: str, key: str) -> Any:
    if value is None or row.kind is None:
        return value
    if row.kind in (int, float):
        fits = type(value) in (int, row.kind) and 0 <= value < math.inf
    else:
        fits = isinstance(value, row.kind)
    if not fits or (row.required and not value):
        raise RefoldError(f"{where}: {key} is {value!r:.60}, which cannot be right. Correct it.")
    return row.kind(value)
