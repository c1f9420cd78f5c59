"""What a multimodal model is: a language model inside a wrapper, beside other towers.

A family's module lists its wrappers in `WRAPPERS`. Each tower is a small family of its own, with
one spelling in the wrapper and one in llama.cpp's mmproj file.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import cast

from refold.containers.documents import Document
from refold.families import mentioning
from refold.families.common.gguf import Limit
from refold.model.config import Config, lookup
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, ConfigMap, Facts
from refold.model.mapping.table import Table
from refold.model.model import Prefixes

# A tower's keys find the language model's facts and the processor's settings in these sections.
TEXT, PROCESSOR = "text_config", "preprocessor"
WHOLE_PROCESSOR = "processor"  # settings of the processor that joins text to images
WIDTH = "text_hidden_size"  # of what a tower hands to the language model

# Where releases put the language model.
OUTSIDE: Prefixes = (("", "language_model."),)
INSIDE: Prefixes = (("model.", "model.language_model."),)
INSIDE_AS_TEXT: Prefixes = (("model.", "model.text_model."),)


@dataclass(frozen=True, eq=False)
class InWrapper:
    """A tower's spelling in `hf`."""

    rows: Table  # as released
    keys: Mapping[str, ConfigKey | str] = field(default_factory=dict)  # facts outside its section
    constants: Facts = field(default_factory=dict)  # for a config that is made from an mmproj file
    section: str = "vision_config"
    claims: Callable[[Document], bool] = lambda _: True  # whether that section is of this tower
    unused: tuple[str, ...] = ()  # starts of the plain names of tensors that nothing runs
    without_unused: Facts = field(default_factory=dict)  # the config's keys once they are gone
    moved: Callable[[Facts], Prefixes] | None = None  # names that a template cannot number

    @property
    def config(self) -> ConfigMap:
        return ConfigMap({f"{TEXT}.hidden_size": WIDTH, **self.keys})


@dataclass(frozen=True, eq=False)
class InMmproj:
    """A tower's spelling in llama.cpp's second file.

    Its keys come after `clip.`. A key that has a tensor's name is given that tensor's shape.
    """

    projector: str
    rows: Table
    keys: Mapping[str, ConfigKey]
    older: tuple[Table, ...] = ()  # rows of other files that llama.cpp loads
    limits: tuple[Limit, ...] = ()
    modality: str = "vision"
    token_rows: Mapping[str, str] = field(default_factory=dict)  # tensors that copy an embedding
    halves: str = ""  # roles whose weight llama.cpp takes in F16 only
    column_biases: str = ""  # roles whose bias is stored as [outputs, 1]

    @property
    def config(self) -> ConfigMap:
        return ConfigMap(self.keys)


@dataclass(frozen=True, eq=False)
class Multimodal:
    name: str  # transformers' `model_type`
    architecture: str
    text: str  # the family of its language model
    prefixes: Prefixes
    towers: tuple[Family, ...] = ()
    tokens: Mapping[str, str] = field(default_factory=dict)  # keys that hold these tokens' ids
    any_text: bool = False  # whether its config may name another family
    constants: Facts = field(default_factory=dict)  # as a tower's
    also_saved: Prefixes = ()  # what transformers may make of its language model's names
    loaded_as: Prefixes = ()  # the names that transformers gives stored modules, as adapters have
    text_defaults: Facts = field(default_factory=dict)  # in place of its language model's own
    text_facts: Mapping[str, Callable[[Document], object]] = field(default_factory=dict)

    def towers_in(self, config: Document) -> list[Family]:
        """Return those of its towers that a config declares."""
        sections = ((tower, lookup(config, in_wrapper(tower).section)) for tower in self.towers)
        return [t for t, own in sections if isinstance(own, dict) and in_wrapper(t).claims(own)]


@dataclass(frozen=True, eq=False)
class Alone:
    """For a family that transformers has only inside a wrapper: its equal on text alone."""

    family: Family | None  # None if it has no equal
    facts: Config = field(default_factory=dict)  # where the defaults of the two differ


def wrappers_mentioning(word: object = None) -> list[Multimodal]:
    return cast(list[Multimodal], mentioning(word, "WRAPPERS"))


def multimodal_of(config: Document) -> Multimodal | None:
    """A wrapper that has a choice of towers is listed once for each."""
    name = str(config.get("model_type"))
    named = (kind for kind in wrappers_mentioning(name) if kind.name == name)
    return max(named, key=lambda kind: len(kind.towers_in(config)), default=None)


def in_wrapper(tower: Family) -> InWrapper:
    spelling = tower.spelling(InWrapper)
    assert spelling, tower.name
    return spelling


def in_mmproj(tower: Family) -> InMmproj:
    spelling = tower.spelling(InMmproj)
    assert spelling, tower.name
    return spelling


def with_sections(facts: Config, *usual: int) -> Config:
    """Fill in how many rotary pairs follow time, height and width."""
    return {"rope_scaling": {"mrope_section": list(usual), **(facts["rope_scaling"] or {})}}
