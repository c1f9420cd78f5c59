"""What an architecture is: its parts, its config's defaults, and its spelling in each layout."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from refold.basics.errors import RefoldError
from refold.model.config import Config
from refold.model.layer_keys import LayerKey
from refold.model.part import Formula, Part, Parts, Tower, every
from refold.model.parts.norms import NORM_OFFSET
from refold.model.roles import Pattern
from refold.model.row_checks import Roles, spelling_mistakes
from refold.model.rows import Rows, Table, as_row, plus
from refold.model.spelling import Spelling, Unsupported
from refold.model.traits import Trait

Switches = Mapping[str, str | bool]  # roles, with spaces between: always, or when this fact is true
# A model is written in the first of several spellings that suits it, and read from any.
Spellings = Spelling | tuple[Spelling, ...] | Unsupported
LAYOUTS = ("hf", "gguf", "mlx", "megatron", "torchtitan", "mlc", "rtp_llm", "ollama")


@dataclass(frozen=True, eq=False)
class Head:
    """What another class of a family has in place of the language head."""

    ending: str  # of that class's name
    parts: Parts = ()
    rows: Table = field(default_factory=dict)  # in `hf`
    biases: Switches = field(default_factory=dict)
    defaults: Config = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Alone:
    """For a family that transformers has only inside a multimodal model: its equal on text."""

    family: Family | None  # None if it has no equal
    facts: Config = field(default_factory=dict)  # where the defaults of the two differ


@dataclass(frozen=True, eq=False)
class OwnCode:
    """Says that transformers has no class for a model, whose releases bring their own code."""

    kin: str | None = None  # a stock `model_type`, which it becomes where both compute the same
    facts: Formula = lambda _: {}  # those that the kin states otherwise, or has besides


@dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    name: str  # transformers' `model_type`
    architecture: str  # transformers' class
    releases: tuple[str, ...] = ()  # the names that people know its models by
    own_code: OwnCode | None = None
    tower: Tower
    # Every fact that its config class has and its code reads. One that no part accounts for is
    # compared as it is, so a layout that cannot state it refuses the model.
    defaults: Mapping[str, Any]
    biases: Switches = field(default_factory=dict)
    optional: Switches = field(default_factory=dict)  # roles that only some configs have
    renamed: Mapping[str, str] = field(default_factory=dict)  # its class's key: the fact it states
    aliases: Mapping[str, str] = field(default_factory=dict)  # the same, for keys of older configs
    derive: Formula | None = None  # facts that its config class works out
    layer_keys: Mapping[str, LayerKey] = field(default_factory=dict)  # how `--layers` changes these
    other_names: tuple[str, ...] = ()  # `model_type`s that releases give to the same class
    other_classes: tuple[str, ...] = ()  # classes that compute the same
    foreign: tuple[str, ...] = ()  # keys of other architectures that took over its `model_type`
    heads: tuple[Head, ...] = ()  # its other heads, if they are not those that decoders share
    alone: Alone | None = None
    own_cache: bool = False  # an engine's cache does not follow from its roles, as if layers repeat
    section: str = ""  # for a vision or audio tower: its key in the multimodal model's config

    hf: Spellings = ()
    gguf: Spellings = ()
    mlx: Spellings = ()
    megatron: Spellings = ()
    torchtitan: Spellings = ()
    mlc: Spellings = ()
    rtp_llm: Spellings = ()
    ollama: Spellings = ()  # for a tower: in the GGUFs of Ollama's own converter. It is only read
    dialects: tuple[str, ...] = ()  # the layouts of `spellings/dialects` that hold it

    # These two are set in a family that was made from the `plain` one, with another head.
    head: Head | None = None
    plain: Family | None = None

    def __post_init__(self) -> None:
        if self.plain is None:
            for layout in LAYOUTS:
                for spelling in self.spellings(layout):
                    if mistakes := spelling_mistakes(spelling, self.placed_roles):
                        raise ValueError(f"{self.name} in {layout}: {'; '.join(mistakes)}")

    def spellings(self, layout: str) -> tuple[Spelling, ...]:
        """Return its spellings in one of `LAYOUTS`; none if that layout does not hold it."""
        stated = getattr(self, layout)
        return (
            (stated,) if isinstance(stated, Spelling) else stated if type(stated) is tuple else ()
        )

    def spelling(self, layout: str) -> Spelling:
        """Return its first spelling in a layout, or refuse with the reason why it has none."""
        for spelling in self.spellings(layout):
            return spelling
        stated = getattr(self.plain or self, layout)
        what = self.architecture if self.plain else f"{self.name} model"
        why = f": {stated.reason}" if isinstance(stated, Unsupported) else ""
        if self.plain and self.plain.spellings(layout):
            why = f": its engine has no such head for a {self.name} model"
        raise RefoldError(f"The {layout.replace('_', '-')} layout cannot hold a {what}{why}.")

    @cached_property
    def parts(self) -> list[Part]:
        tower = self.tower
        return list(dict.fromkeys(every((tower.first, tower.layer, tower.last, tower.mtp))))

    @cached_property
    def roles(self) -> dict[str, Pattern]:
        """Each role that a model of this family can have."""
        return {name: pattern for part in self.parts for name, pattern in part.roles.items()}

    @cached_property
    def placed_roles(self) -> Roles:
        """Its roles and those of its other heads, by where they lie."""
        parts = (part for head in self.heads for part in every(head.parts))
        of_heads = {name: pattern for part in parts for name, pattern in part.roles.items()}
        return Roles(of_heads | self.roles, self.layer_roles, self.mtp_roles)

    @cached_property
    def layer_roles(self) -> set[str]:
        return {name for part in every(self.tower.layer) for name in part.roles}

    @cached_property
    def mtp_roles(self) -> set[str]:
        """The roles that only its MTP layers have."""
        held = {name for part in every(self.tower.mtp) for name in part.roles}
        return held - self.layer_roles

    def roles_with(self, trait: Trait) -> set[str]:
        return {name for name, pattern in self.roles.items() if pattern.traits & trait}

    @property
    def sparse(self) -> bool:
        return bool(self.roles_with(Trait.EXPERT))

    @property
    def required_roles(self) -> set[str]:
        optional = {role for roles in self.optional for role in roles.split()}
        return self.roles.keys() - optional - self.mtp_roles - self.roles_with(Trait.OPTIONAL)

    @property
    def required_biases(self) -> set[str]:
        return {role for roles, on in self.biases.items() if on is True for role in roles.split()}

    @property
    def switches(self) -> set[str]:
        """The facts that only say which tensors there are."""
        return {
            on for on in (*self.biases.values(), *self.optional.values()) if isinstance(on, str)
        }

    @property
    def synonyms(self) -> dict[str, str]:
        return {**self.aliases, **self.renamed}

    @cached_property
    def known_facts(self) -> set[str]:
        read = (
            key for p in self.parts for key in (*p.compared, *p.restated) if key not in p.neutral
        )
        return {*self.defaults, *self.switches, *read}

    @cached_property
    def code(self) -> dict[str, Any]:
        """What its parts do whatever the config says."""
        return {key: value for part in self.parts for key, value in part.code.items()}

    @property
    def norm_offset(self) -> float:
        """What its norms add to their weights before they multiply."""
        return float(self.code.get(NORM_OFFSET, 0.0))


def with_norm_offsets(table: Table, family: Family) -> Rows:
    """Return a table whose norms hold what the family's code adds to them, such as Gemma's 1."""
    norms = family.roles_with(Trait.NORM) - family.roles_with(Trait.UNSHIFTED)
    shifted = {
        n: plus(r, family.norm_offset) for n, r in table.items() if as_row(r).roles[0] in norms
    }
    return Rows({**table, **shifted})
