"""A layout's config keys against the model's facts: one table, with no direction."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from refold.basics.errors import RefoldError, listed
from refold.containers.documents import Document
from refold.model.assumptions import Assumptions, assumed_facts
from refold.model.config import ABSENT, Config, Facts, lookup, with_changes
from refold.model.facts import differences
from refold.model.family import Family
from refold.model.keys import ConfigKey, Keys, as_keys
from refold.model.model import Model

_IDENTITY = ("architectures", "auto_map", "model_type", "quantization_config")


class Unsure(NamedTuple):
    """A guess that changes what the model computes, and that no known release bears out."""

    value: Any
    is_likely: bool = False  # then it is a caveat, and otherwise refused


@dataclass(frozen=True)
class ConfigMap:
    """Reads and writes one layout's config. Keys on either side may be dotted."""

    keys: Keys = field(default_factory=dict)
    required: tuple[str, ...] = ()  # keys of the layout that have no default
    defaults: Facts = field(default_factory=dict)  # facts when a key is absent or null
    assumes: Assumptions = field(default_factory=dict)  # these give the facts that no key states
    derived: tuple[str, ...] = ()  # facts that its code works out, whatever the config says
    constants: Facts = field(default_factory=dict)  # written, and never read
    carries_others: bool = False  # other keys mean what they mean to transformers
    guesses: Facts = field(default_factory=dict)  # for facts that no key states; or formulas
    foreign: tuple[str, ...] = ()  # keys that only a model of another architecture has

    @property
    def rows(self) -> dict[str, ConfigKey]:
        return as_keys(self.keys)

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
        if missing := [key for key in required if _find_value(native, key, rows.get(key)) is None]:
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
                value = _check_value(_find_value(native, key, row), row, where, prefix + key)
                if value is None and not (row.nullable and key in native):
                    value = row.default
                if value is not ABSENT:
                    found |= row.facts(value, seen)
            assumed = {k: v for k, v in assumed_facts(self.assumes, seen).items() if k not in found}
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise RefoldError(
                f"{where}: its values do not fit together ({error!r:.80})."
            ) from error
        stated = with_changes(others, {k: v for k, v in found.items() if not k.startswith("_")})
        absent = {k: v for k, v in self.defaults.items() if lookup(stated, k) is None}
        return with_changes(stated, {**absent, **assumed})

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
            own = {*(row.fact for row in self.rows.values()), *self.assumes, *self.derived}
            own.update(_IDENTITY)
            others = {k: v for k, v in (model.config | facts).items() if k not in own}
        return with_changes({**self.constants, **others}, self.values(model.facts))

    def contradicted(self, native: Document, facts: Facts) -> Iterator[str]:
        """Yield the computed keys that hold other values than these facts give."""
        for key, row in self.rows.items():
            stored = None if row.fact or row.decode else _find_value(native, key, row)
            if stored is not None and any(differences({key: stored}, {key: row.value(facts)})):
                yield key


def _find_value(native: Document, key: str, row: ConfigKey | None) -> Any:
    values = (native.get(name, lookup(native, name)) for name in (key, *(row.older if row else ())))
    return next((value for value in values if value is not None), None)


def _check_value(value: Any, row: ConfigKey, where: str, key: str) -> Any:
    if value is None or row.kind is None:
        return value
    if row.kind in (int, float):
        fits = type(value) in (int, row.kind) and 0 <= value < math.inf
    else:
        fits = isinstance(value, row.kind)
    if not fits or (row.required and not value):
        raise RefoldError(f"{where}: {key} is {value!r:.60}, which cannot be right. Correct it.")
    return row.kind(value)
