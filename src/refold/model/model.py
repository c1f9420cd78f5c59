"""The model that every layout is read into and written from."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from refold.errors import RefoldError
from refold.lazy.codec import BF16, FLOATS, Codec, Scalar, float_named
from refold.lazy.tensor import Tensor
from refold.model import facts
from refold.model.config import Config
from refold.model.family import Family
from refold.model.roles import EMBED, HEAD, Geometry, Key
from refold.storage.blob import Blob


@dataclass(frozen=True)
class Origin:
    """What the source said in its own terms, for a target that speaks the same ones."""

    layout: str = ""
    config: Config | None = None
    details: Any = None


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model around the language model. Its other towers are the model's `extras`."""

    config: Config
    text_key: str | None  # where the language model's config lies in it
    prefixes: tuple[tuple[str, str], ...]  # (start of a plain name, what the wrapper makes of it)


@dataclass(frozen=True)
class Model:
    """With no family, the architecture is unknown and every tensor is in `extras`."""

    family: Family | None
    config: Config  # under the keys of transformers 4
    guessed: frozenset[str] = frozenset()  # dotted keys of `config` that no file stated
    tensors: dict[Key, Tensor] = field(default_factory=dict)
    extras: dict[str, Tensor] = field(default_factory=dict)  # no role: they travel by name
    buffers: dict[str, Tensor] = field(default_factory=dict)  # derivable: only a copy keeps them
    widened: frozenset[Key] = frozenset()  # F32 only because the source's format demands it
    files: dict[str, Blob] = field(default_factory=dict)  # the tokenizer and other side files
    wrapper: Wrapper | None = None
    refusal: str | None = None  # why these tensors can only be copied, if that is so
    origin: Origin = Origin()

    @property
    def known_family(self) -> Family:
        if self.refusal:
            raise RefoldError(self.refusal)
        if self.family is None:
            kind = self.config.get("model_type")
            what = f"the architecture {kind!r:.60}" if kind else "a model that has no config"
            raise RefoldError(
                f"refold does not know {what}, so it cannot change its layout: shapes do not show "
                "the order of rows. It can reshard and cast it.\n"
                "If the config is missing, give it with --base."
            )
        return self.family

    @cached_property
    def facts(self) -> Config:
        return facts.resolve(self.known_family, self.config)

    @cached_property
    def geometry(self) -> Geometry:
        return facts.geometry(self.known_family, self.facts)

    @cached_property
    def maths(self) -> Config:
        return facts.maths(self.known_family, self.facts)

    @property
    def layers(self) -> int:
        return int(self.facts["num_hidden_layers"])

    def implied_keys(self) -> list[Key]:
        return list(facts.implied_keys(self.known_family, self.facts))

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
        return replace(self, config=self.config | changes, guessed=self.guessed - changes.keys())

    def with_head(self) -> Model:
        """A tied head as a tensor of its own, for layouts that always store one."""
        return replace(
            self, tensors={**self.tensors, HEAD: self.tensors.get(HEAD, self.tensors[EMBED])}
        )
