"""llama.cpp's architectures, each a family with one of its spellings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from refold.containers.documents import Document
from refold.containers.gguf.keys import ARCHITECTURE
from refold.containers.gguf.values import Metadata, scalar
from refold.errors import RefoldError
from refold.families import mentioning
from refold.families.common.gguf import USUAL_ROWS, InGguf
from refold.families.common.gguf_keys import USUAL_KEYS
from refold.mapping.assembly import best_table
from refold.mapping.config_map import ConfigMap
from refold.mapping.table import Table, norms_plus, only, overlay
from refold.model.family import Family
from refold.model.model import Model

_CAUSAL = "attention.causal"


@dataclass(frozen=True, eq=False)
class Architecture:
    family: Family
    spelling: InGguf

    @property
    def name(self) -> str:
        return self.spelling.name

    @cached_property
    def table(self) -> Table:
        return self._table({})

    @cached_property
    def config(self) -> ConfigMap:
        keys = {key: row for key, row in {**USUAL_KEYS, **self.spelling.keys}.items() if row}
        return ConfigMap(keys, implied=self.spelling.implied).of(self.family)

    def table_for(self, stored: Mapping[str, object], model: Model) -> Table:
        """Return the table that a file with these tensors follows."""
        changes: Table = {}
        for older in self.spelling.older:
            tables = [self._table(changes), self._table({**changes, **older})]
            changes = {**changes, **older} if best_table(model, tables, stored) else changes
        return self._table(changes)

    def _table(self, changes: Table) -> Table:
        rows = overlay(overlay(USUAL_ROWS, self.spelling.rows), changes)
        held = self.family.roles.keys() - set(self.spelling.lacks.split())
        return norms_plus(only(rows, held), self.family)

    def claims(self, keys: Document) -> bool:
        """Whether llama.cpp runs a file with these keys as this family."""
        rows = self.config.rows
        by_layer = any(r.kind is int and isinstance(keys.get(k), list) for k, r in rows.items())
        if self.spelling.borrowed or by_layer or not (_CAUSAL in rows or keys.get(_CAUSAL, True)):
            return False
        if self.spelling.claims:
            return self.spelling.claims(keys)
        return bool(keys.get("expert_count")) == self.family.sparse


@cache
def architectures_of(family: Family) -> list[Architecture]:
    """Return those that a family is read from."""
    return [Architecture(family, each) for each in family.spellings if isinstance(each, InGguf)]


def architecture_of(model: Model) -> Architecture:
    """Return the one that a model is written as: the first that suits it."""
    family = model.known_family
    for architecture in architectures_of(family):
        if not architecture.spelling.when or architecture.spelling.when(model.facts):
            return architecture
    raise RefoldError(f"The gguf layout cannot hold a {family.name} model.")


def own_keys(metadata: Metadata, section: str | None = None) -> Document:
    """Return the values of the keys that start with the architecture's name, without that name."""
    prefix = f"{section or scalar(metadata, ARCHITECTURE)}."
    return {k.removeprefix(prefix): v.plain for k, v in metadata.items() if k.startswith(prefix)}


def stored_architecture(metadata: Metadata) -> Architecture | None:
    """Return the one that llama.cpp runs a file as; None if refold knows no such family."""
    name, keys = str(scalar(metadata, ARCHITECTURE)), own_keys(metadata)
    named = (a for family in mentioning(name) for a in architectures_of(family) if a.name == name)
    return next((architecture for architecture in named if architecture.claims(keys)), None)
