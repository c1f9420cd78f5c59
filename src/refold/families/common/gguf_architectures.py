"""llama.cpp's architectures, each a family with one of its spellings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.containers.gguf.keys import ARCHITECTURE
from refold.containers.gguf.values import Metadata, scalar
from refold.families import mentioning
from refold.families.common import heads
from refold.families.common.gguf import PREDICTION_ROWS, USUAL_ROWS, InGguf
from refold.families.common.gguf_keys import TOKEN_TYPE_COUNT, USUAL_KEYS, Keys
from refold.model.config import ABSENT
from refold.model.family import Family
from refold.model.mapping.assembly import best_table
from refold.model.mapping.config_map import ConfigMap, whole
from refold.model.mapping.table import Table, as_row, norms_plus, only, overlay
from refold.model.model import Model
from refold.tensors.tensor import Tensors

HEADLESS = "refold.headless"  # without this key, a file that has no head is a tied model
_CAUSAL, _TOKEN_TYPES = "attention.causal", "token_types.weight"
# Any architecture may give these for each layer. If all layers agree, that is one number.
_BY_LAYER = ("feed_forward_length", "attention.head_count", "attention.head_count_kv")


def _prediction_keys(depth: str) -> Keys:
    """llama.cpp counts prediction layers among its blocks."""
    layers, blocks = "num_hidden_layers", USUAL_KEYS["block_count"]
    assert blocks
    return {
        "block_count": replace(blocks, encode=lambda f: f[layers] + (f[depth] or 0)),
        "nextn_predict_layers": replace(
            whole(depth, 0),
            encode=lambda f: f[depth] or ABSENT,
            decode=lambda count, f: {depth: count, layers: f[layers] - count},
        ),
    }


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
        depth = self.family.tower.prediction_depth
        counts = _prediction_keys(depth) if depth else {}
        # The counts come first, since arrays are read for as many layers as they leave.
        every = {**counts, **USUAL_KEYS, **counts, **self.spelling.keys}
        keys = {key: row for key, row in every.items() if row}
        return ConfigMap(keys, implied=self.spelling.implied).of(self.family)

    def suits(self, model: Model) -> bool:
        return not self.spelling.when or bool(self.spelling.when(model.facts))

    def table_for(self, stored: Mapping[str, object], model: Model) -> Table:
        """Return the table that a file with these tensors follows."""
        changes: Table = {}
        only_read = self.family.prediction_roles and not self.spelling.predicts
        for older in (*self.spelling.older, *([PREDICTION_ROWS] if only_read else [])):
            tables = [self._table(changes), self._table({**changes, **older})]
            changes = {**changes, **older} if best_table(model, tables, stored) else changes
        return self._table(changes)

    def _table(self, changes: Table) -> Table:
        usual = {**USUAL_ROWS, **(PREDICTION_ROWS if self.spelling.predicts else {})}
        rows = overlay(overlay(usual, self.spelling.rows), changes)
        held = self.family.roles.keys() - set(self.spelling.lacks.split())
        return norms_plus(only(rows, held), self.family)

    def looks_ahead(self, window: object) -> bool:
        """Whether llama.cpp attends to later tokens as transformers does, when it is told to."""
        usual = _CAUSAL in self.config.rows and not (window or self.family.code.get("alibi"))
        return usual or _CAUSAL in self.spelling.keys

    def with_head(self, ending: str | None) -> Architecture | None:
        """Return the same one with another head; None if llama.cpp runs no such thing."""
        family = heads.variant(self.family, ending)
        if family is self.family:
            return self
        others = architectures_of(family) if family else ()
        return next((other for other in others if other.name == self.name), None)

    def claims(self, keys: Document) -> bool:
        """Whether llama.cpp runs a file with these keys as this family."""
        rows = self.config.rows
        by_layer = any(r.kind is int and isinstance(keys.get(k), list) for k, r in rows.items())
        if self.spelling.borrowed or by_layer:
            return False
        if not (keys.get(_CAUSAL, True) or self.looks_ahead(keys.get("attention.sliding_window"))):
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
        if architecture.suits(model):
            return architecture
    plain = heads.variant(family, None)
    if plain and plain is not family and architectures_of(plain):
        raise RefoldError(
            f"The gguf layout cannot hold a {family.architecture}: llama.cpp has no such head for "
            f"a {family.name} model."
        )
    raise RefoldError(f"The gguf layout cannot hold a {family.name} model.")


def own_keys(metadata: Metadata, section: str | None = None) -> Document:
    """Return the values of the keys that start with the architecture's name, without that name."""
    prefix = f"{section or scalar(metadata, ARCHITECTURE)}."
    keys = {k.removeprefix(prefix): v.plain for k, v in metadata.items() if k.startswith(prefix)}
    arrays = ((key, keys[key]) for key in _BY_LAYER if isinstance(keys.get(key), list))
    return keys | {key: sizes[0] for key, sizes in arrays if len(set(sizes)) == 1}


def shown_keys(tensors: Tensors) -> Document:
    """Return the keys whose values llama.cpp checks against the shapes of these tensors."""
    return {TOKEN_TYPE_COUNT: tensors[_TOKEN_TYPES].rows} if _TOKEN_TYPES in tensors else {}


def stored_architecture(metadata: Metadata, tensors: Tensors) -> Architecture | None:
    """Return the one that llama.cpp runs a file as; None if refold knows no such family."""
    name, keys = str(scalar(metadata, ARCHITECTURE)), own_keys(metadata) | shown_keys(tensors)
    named = (a for family in mentioning(name) for a in architectures_of(family) if a.name == name)
    found = next((architecture for architecture in named if architecture.claims(keys)), None)
    return found and _with_stored_head(found, metadata, tensors)


def _with_stored_head(
    plain: Architecture, metadata: Metadata, tensors: Tensors
) -> Architecture | None:
    if "cls.output.weight" in tensors and (ranking := plain.with_head(heads.SEQUENCE)):
        needed = heads.head_roles(ranking.family) & ranking.family.required_roles
        names = (name for name, row in ranking.table.items() if as_row(row).roles[0] in needed)
        return ranking if all(f"{name}.weight" in tensors for name in names) else None
    headless = plain.spelling.head == "none" or scalar(metadata, HEADLESS)
    return plain.with_head(heads.NONE) if headless else plain
