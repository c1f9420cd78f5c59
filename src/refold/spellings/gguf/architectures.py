"""llama.cpp's architectures, each a family with one of its spellings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.containers.gguf.keys import ARCHITECTURE
from refold.containers.gguf.values import Metadata, scalar
from refold.model.config import ABSENT
from refold.model.family import Family, with_norm_offsets
from refold.model.keys import ConfigKey, Keys, int_key
from refold.model.mapping.assembly import best_table
from refold.model.mapping.config_map import ConfigMap
from refold.model.mapping.recoded import with_working_rows
from refold.model.model import Model
from refold.model.rows import Table, only, overlay, roles_in
from refold.model.spelling import Spelling
from refold.spellings import heads
from refold.spellings.gguf.keys import TOKEN_TYPE_COUNT, USUAL_KEYS
from refold.spellings.gguf.rows import MTP
from refold.tensors.tensor import Tensors

HEADLESS = "refold.headless"  # without this key, a file that has no head is a tied model
MTP_COUNT = "nextn_predict_layers"
_CAUSAL, _TOKEN_TYPES = "attention.causal", "token_types.weight"
# Any architecture may give these for each layer. If all layers agree, that is one number.
_BY_LAYER = ("feed_forward_length", "attention.head_count", "attention.head_count_kv")


def _mtp_keys(depth: str) -> Keys:
    """Return the keys that count layers, where llama.cpp counts MTP layers among its blocks."""
    layers, blocks = "num_hidden_layers", USUAL_KEYS["block_count"]
    assert isinstance(blocks, ConfigKey)
    return {
        "block_count": replace(blocks, encode=lambda f: f[layers] + (f[depth] or 0)),
        MTP_COUNT: replace(
            int_key(depth, 0),
            encode=lambda f: f[depth] or ABSENT,
            decode=lambda count, f: {depth: count, layers: f[layers] - count},
        ),
    }


@dataclass(frozen=True, eq=False)
class Architecture:
    family: Family
    spelling: Spelling

    @property
    def name(self) -> str:
        return self.spelling.name or self.family.name

    @cached_property
    def table(self) -> Table:
        return self._table({})

    @cached_property
    def config(self) -> ConfigMap:
        depth = self.family.tower.mtp_depth
        counts = _mtp_keys(depth) if depth else {}
        # The counts come first, since arrays are read for as many layers as they leave.
        every = {**counts, **USUAL_KEYS, **counts, **self.spelling.keys}
        return ConfigMap(every, assumes=self.spelling.assumes).of(self.family)

    def suits(self, model: Model) -> bool:
        return not self.spelling.when or bool(self.spelling.when(model.facts))

    def count_tokens(self, model: Model) -> int:
        """Return how many tokens the file must list: one for each row that is not padding."""
        unpadded = self.config.rows.get("vocab_size_unpadded")
        return int(unpadded.value(model.facts) if unpadded else model.facts["vocab_size"])

    def table_for(self, stored: Mapping[str, object], model: Model) -> Table:
        """Return the table that a file with these tensors follows."""
        changes: Table = {}
        unwritten = self.family.mtp_roles - roles_in(self.spelling.rows)
        for older in (*self.spelling.older, *([only(MTP, unwritten)] if unwritten else [])):
            tables = [self._table(changes), self._table({**changes, **older})]
            changes = {**changes, **older} if best_table(model, tables, stored) else changes
        return self._table(changes)

    def _table(self, changes: Table) -> Table:
        rows = only(overlay(with_working_rows(self.spelling), changes), self.family.roles)
        return with_norm_offsets(rows, self.family)

    def looks_ahead(self, window: object) -> bool:
        """Return whether llama.cpp can attend to later tokens as transformers does."""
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
        """Return whether llama.cpp runs a file with these keys as this family."""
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
    return [Architecture(family, each) for each in family.spellings("gguf")]


def architecture_of(model: Model) -> Architecture:
    """Return the one that a model is written as: the first that suits it."""
    family = model.known_family
    family.spelling("gguf")  # refuses a family that has none
    for architecture in architectures_of(family):
        if architecture.suits(model):
            return architecture
    raise RefoldError(f"The gguf layout cannot hold a {family.name} model of this config.")


def own_keys(metadata: Metadata, section: str | None = None) -> Document:
    """Return the values of the keys that start with the architecture's name, without that name."""
    prefix = f"{section or scalar(metadata, ARCHITECTURE)}."
    keys = {k.removeprefix(prefix): v.plain for k, v in metadata.items() if k.startswith(prefix)}
    arrays = ((key, keys[key]) for key in _BY_LAYER if isinstance(keys.get(key), list))
    return keys | {key: sizes[0] for key, sizes in arrays if len(set(sizes)) == 1}


def shown_keys(tensors: Tensors) -> Document:
    """Return the keys whose values llama.cpp checks against the shapes of these tensors."""
    return {TOKEN_TYPE_COUNT: tensors[_TOKEN_TYPES].rows} if _TOKEN_TYPES in tensors else {}
