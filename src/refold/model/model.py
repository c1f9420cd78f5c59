"""The model that every layout is read into and written from."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from refold.basics.errors import RefoldError
from refold.containers.gguf.values import Metadata
from refold.model.cards.card import Card
from refold.model.config import ABSENT, TIED, Config, lookup, with_changes
from refold.model.facts import Resolved, resolve
from refold.model.family import Family
from refold.model.modules import Modules
from refold.model.roles import EMBED, HEAD, Geometry, Key
from refold.model.rows import Table
from refold.model.spelling import Prefixes
from refold.model.traits import Trait
from refold.storage.blob import Blob
from refold.tensors.codec import BF16, FLOATS, Codec, Scalar, float_named
from refold.tensors.tensor import Tensor


@dataclass(frozen=True)
class Origin:
    """What the source said in its own terms. A layout that needs more for a copy subclasses it."""

    layout: str = ""
    config: Config | None = None
    metadata: Metadata | None = None  # a GGUF's keys
    stored_head: bool = False  # a copy keeps a stored head even if it is tied

    @property
    def names(self) -> str:
        """The layout whose names the extras have."""
        return self.layout


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model around the language model. Its other towers are the model's `extras`."""

    config: Config
    text_key: str | None  # where the language model's config lies in it
    prefixes: Prefixes
    layout: str = "hf"  # whose names and config it has
    from_base: bool = False  # the source had the language model alone


class Change(NamedTuple):
    """What adapters made of a tensor."""

    before: Tensor
    exact: Tensor  # with them, and not rounded


def add_prefix(name: str, prefixes: Prefixes) -> str:
    """Return the name that a tensor of the language model has inside a wrapper."""
    for old, new in prefixes:
        if name.startswith(old):
            return new + name[len(old) :]
    return name


@dataclass(frozen=True)
class Model:
    """With no family, the architecture is unknown and every tensor is in `extras`."""

    family: Family | None
    config: Config  # under the keys of transformers 4
    guessed: frozenset[str] = frozenset()  # dotted keys of `config` that no file stated
    tensors: dict[Key, Tensor] = field(default_factory=dict)
    table: Table = field(default_factory=dict)  # by which they were read
    extras: dict[str, Tensor] = field(default_factory=dict)  # no role: they travel by name
    strays: tuple[str, ...] = ()  # those of the extras that the config does not explain
    buffers: dict[str, Tensor] = field(default_factory=dict)  # derivable: only a copy keeps them
    widened: frozenset[Key] = frozenset()  # F32 only because the source's format demands it
    kept_in_f32: frozenset[Key | str] | None = None  # by its base, if the source has F32 alone
    supplied: frozenset[str] = frozenset()  # MTP layers among the extras, from its base
    merged: dict[Tensor, Change] = field(default_factory=dict)  # by the tensor that resulted
    files: dict[str, Blob] = field(default_factory=dict)  # the tokenizer and other side files
    wrapper: Wrapper | None = None
    unread_towers: str | None = None  # a file beside it that holds towers, and cannot be read
    modules: Modules | None = None  # an embedder's, where `files` do not describe them
    refusal: str | None = None  # why these tensors can only be copied, if that is so
    untranslated: Config = field(default_factory=dict)  # the source's keys that no fact stands for
    origin: Origin = Origin()
    card: Card = field(default_factory=Card)

    @property
    def known_family(self) -> Family:
        if self.refusal:
            raise RefoldError(self.refusal)
        if self.family is None:
            raise RefoldError(self._explain_unknown())
        return self.family

    def _explain_unknown(self) -> str:
        kind = self.config.get("model_type")
        what = f"the architecture {kind!r:.60}" if kind else "a model that has no config"
        text = (
            f"refold does not know {what}, so it cannot change its layout: shapes do not show "
            "the order of rows. It can reshard and cast it"
        )
        if self.origin.metadata is not None:
            return f"{text}, and quantize it as a GGUF."
        if not kind:
            return f"{text}.\nIf the config is missing, give it with --base."
        return (
            f"{text}.\nFor a GGUF, use llama.cpp's converter if that knows it, and then refold:\n"
            "  python convert_hf_to_gguf.py FOLDER --outtype bf16 --outfile model-BF16.gguf\n"
            "  refold convert model-BF16.gguf model-Q4_K_M.gguf --quant q4_k_m"
        )

    @cached_property
    def _resolved(self) -> Resolved:
        return resolve(self.known_family, self.config)

    @property
    def facts(self) -> Config:
        return self._resolved.facts

    @property
    def geometry(self) -> Geometry:
        return self._resolved.geometry

    @cached_property
    def maths(self) -> Config:
        """All that changes logits apart from the weights, so that two models can be compared."""
        return self._resolved.maths | self.untranslated

    @property
    def layers(self) -> int:
        return int(self.facts[self.known_family.tower.depth])

    def possible_keys(self) -> list[Key]:
        """Return every tensor that a model of this config can have, a tied head included."""
        return list(self.geometry.keys())

    def implied_keys(self) -> list[Key]:
        """Return every tensor that a model of this config must have. A tied head is not one."""
        keys = self.geometry.keys(without=Trait.OPTIONAL | Trait.MTP | Trait.AUXILIARY)
        tied = self.facts.get(TIED)
        return [key for key in keys if not (tied and key == HEAD)]

    def traits(self, key: Key) -> Trait:
        return self.geometry.traits(key)

    @property
    def towers(self) -> dict[str, Tensor]:
        """The tensors of a multimodal model's other towers."""
        return {n: t for n, t in self.extras.items() if self.wrapper and n not in self.strays}

    def config_as_saved(self) -> Config:
        """Return the config with each fact under the keys that the family's class has for it."""
        family = self.known_family
        stated = {fact for key, fact in family.synonyms.items() if {key, fact} & self.config.keys()}
        config = self.config | {fact: self.facts[fact] for fact in stated}
        kept = {key: value for key, value in config.items() if key not in family.renamed.values()}
        return with_changes(
            kept, {k: config[fact] for k, fact in family.renamed.items() if fact in stated}
        )

    def stored_name(self, name: str) -> str:
        return add_prefix(name, self.wrapper.prefixes) if self.wrapper else name

    @property
    def parameters(self) -> int:
        return sum(t.size for t in (*self.tensors.values(), *self.extras.values()))

    @cached_property
    def main_codec(self) -> Codec:
        """The type that holds the most weights."""
        sizes: Counter[Codec] = Counter()
        own = (tensor for key, tensor in self.tensors.items() if key not in self.widened)
        for tensor in (*own, *self.extras.values()):
            if tensor.codec.quantized or tensor.codec in FLOATS:
                sizes[tensor.codec] += tensor.size
        return max(sizes, key=sizes.__getitem__, default=BF16)

    @property
    def dtype(self) -> Scalar:
        """The model's float type."""
        if isinstance(self.main_codec, Scalar):
            return self.main_codec
        return float_named(self.config.get("torch_dtype")) or BF16

    def with_facts(self, **changes: Any) -> Model:
        """Return it with these facts, under every name that its config has for them."""
        synonyms = self.family.synonyms if self.family else {}
        stated = (key for key in synonyms if lookup(self.config, key, ABSENT) is not ABSENT)
        spelled = {key: changes[synonyms[key]] for key in stated if synonyms[key] in changes}
        config = with_changes(self.config | changes, spelled) if spelled else self.config | changes
        return replace(self, config=config, guessed=self.guessed - changes.keys())

    def with_head(self) -> Model:
        """Return the model with a tied head as a tensor, for layouts that always store one."""
        if HEAD in self.tensors or not self.geometry.get(HEAD):
            return self
        return replace(self, tensors={**self.tensors, HEAD: self.tensors[EMBED]})
