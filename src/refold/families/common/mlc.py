"""A family's spelling in `mlc`: one of MLC's model types, with the fields of its `model_config`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from refold.containers.documents import Document
from refold.families.common.hf import ATTENTION, MLP, hf_table
from refold.model.config import rope_type
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, ConfigMap, Facts, Keys, written
from refold.model.mapping.table import Table, join, norms_plus, overlay, without
from refold.model.parts.positions import ROTARY, WINDOW

DEFAULT_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BASE: Keys = {"position_embedding_base": "rope_theta"}
HEAD_DIM: Keys = {"head_dim": written(lambda facts: facts["head_dim"])}  # most types work it out
WINDOW_SIZE = ConfigKey(
    "sliding_window",
    default=-1,
    encode=lambda facts: WINDOW.maths(dict(facts))["sliding_window"] or -1,
    decode=lambda size, _: {"sliding_window": None if size in (0, -1) else size},
)
_SIZES = "hidden_size intermediate_size vocab_size num_hidden_layers num_attention_heads"


@dataclass(frozen=True, eq=False)
class InMlc:
    name: str
    rows: Table  # where they differ from transformers'
    keys: Keys
    constants: Facts = field(default_factory=dict)
    implied: Facts = field(default_factory=dict)
    head: Literal["may tie", "stored", "tied"] = "may tie"
    prefill_chunk: int = 8192
    # Facts that it stores and does not obey, each with the fact that it takes in its place, if any.
    ignores: Mapping[str, str | None] = field(default_factory=dict)

    @property
    def config(self) -> ConfigMap:
        return ConfigMap(self.keys, implied=self.implied, constants=self.constants)

    def table(self, family: Family) -> Table:
        rows = overlay(hf_table(family), self.rows)
        return norms_plus(without(rows, "head") if self.head == "tied" else rows, family)


def fused(attention: str) -> Table:
    """Return the two fusions of most types, that of q, k and v under this name."""
    return {ATTENTION + attention: join("q k v"), MLP + "gate_up_proj": join("gate up")}


def keys(same: str) -> dict[str, ConfigKey | str]:
    """Return the sizes, and the fields in `same`, all of which have transformers' names."""
    sizes = {key: ConfigKey(key, required=True) for key in _SIZES.split()}
    return {**sizes, **HEAD_DIM, **{key: key for key in same.split()}}


def one_scaling(kind: str, type_key: str, *fields: str) -> Keys:
    """Return the row of a type that obeys only this kind of rope scaling, named under `type_key`.

    If `fields` are given, it reads only those, and takes any scaling to be of this kind.
    """

    def kept(scaling: Document) -> Document:
        return {type_key: kind} | {key: scaling.get(key) for key in fields} if fields else scaling

    def encode(facts: Facts) -> Document | None:
        scaling = ROTARY.maths(dict(facts))["rope_scaling"]
        return kept(scaling) if rope_type(scaling) == kind else None

    def decode(scaling: object, _: Facts) -> Document:
        obeyed = isinstance(scaling, dict) and type_key in scaling
        return {"rope_scaling": kept(scaling) if isinstance(scaling, dict) and obeyed else None}

    return {"rope_scaling": ConfigKey("rope_scaling", default=None, encode=encode, decode=decode)}
