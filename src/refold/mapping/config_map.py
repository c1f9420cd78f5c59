"""A layout's config keys against transformers', as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from refold.containers.documents import Document
from refold.errors import RefoldError, listed
from refold.model.config import ABSENT, Config, lookup, updated
from refold.model.model import Model

_IDENTITY = ("architectures", "auto_map", "model_type", "quantization_config")


@dataclass(frozen=True)
class ConfigMap:
    """Keys on either side may be dotted."""

    keys: Mapping[str, str] = field(default_factory=dict)  # the layout's key: transformers'
    required: tuple[str, ...] = ()  # keys of the layout that have no default
    defaults: Mapping[str, Any] = field(default_factory=dict)  # facts when a key is absent or null
    implied: Mapping[str, Any] = field(default_factory=dict)  # facts that the layout's code fixes
    derived: tuple[str, ...] = ()  # facts that its code works out, whatever the config says
    constants: Mapping[str, Any] = field(default_factory=dict)  # written, and never read
    carries_others: bool = False  # other keys mean what they mean to transformers

    def read(self, native: Document, where: str) -> Config:
        if missing := [key for key in self.required if lookup(native, key) is None]:
            raise RefoldError(f"{where} lacks {listed(missing)}.")
        own = {
            key.partition(".")[0]
            for key in (*self.keys, *self.constants, *self.derived, *_IDENTITY)
        }
        others = {k: v for k, v in native.items() if self.carries_others and k not in own}
        if "quantization_config" in native:
            others["quantization_config"] = native["quantization_config"]
        found = {fact: lookup(native, key) for key, fact in self.keys.items()}
        stated = updated(others, {fact: v for fact, v in found.items() if v is not None})
        absent = {k: v for k, v in self.defaults.items() if lookup(stated, k) is None}
        return updated(stated, {**absent, **self.implied})

    def write(self, model: Model) -> Document:
        others: Config = {}
        if self.carries_others:
            # The layout's defaults may differ from the family's, so every fact is spelled out.
            spelled = (*model.known_family.defaults, "num_key_value_heads", "head_dim")
            facts = {key: model.facts[key] for key in spelled}
            own = {*self.keys.values(), *self.implied, *self.derived, *_IDENTITY}
            others = {k: v for k, v in (model.config | facts).items() if k not in own}
        found = {key: lookup(model.facts, fact, ABSENT) for key, fact in self.keys.items()}
        mapped = {key: value for key, value in found.items() if value is not ABSENT}
        return updated({**self.constants, **others}, mapped)
