"""What an architecture is: its parts, its config's defaults, and its spelling in each layout."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from refold.model.part import Formula, Part, Tower, every
from refold.model.parts.norms import NORM_OFFSET
from refold.model.roles import Pattern
from refold.model.traits import Trait

_Spelling = TypeVar("_Spelling")
Switches = Mapping[str, str | bool]  # roles, with spaces between: always, or when this fact is true


@dataclass(frozen=True, eq=False)
class Family:
    name: str  # transformers' `model_type`
    architecture: str  # transformers' class
    tower: Tower
    # Every fact that its config class has and its code reads. One that no part accounts for is
    # compared as it is, so a layout that cannot state it refuses the model.
    defaults: Mapping[str, Any]
    spellings: tuple[object, ...] = ()  # one for each layout that holds it
    biases: Switches = field(default_factory=dict)
    optional: Switches = field(default_factory=dict)  # roles that only some configs have
    renamed: Mapping[str, str] = field(default_factory=dict)  # its class's key: the fact it states
    aliases: Mapping[str, str] = field(default_factory=dict)  # the same, for keys of older configs
    derive: Formula | None = None  # facts that its config class works out
    other_names: tuple[str, ...] = ()  # `model_type`s that releases give to the same class
    foreign: tuple[str, ...] = ()  # keys of other architectures that took over its `model_type`

    def spelling(self, kind: type[_Spelling]) -> _Spelling | None:
        """Return its first spelling of this kind, which is the one that is written."""
        return next((each for each in self.spellings if isinstance(each, kind)), None)

    @cached_property
    def parts(self) -> list[Part]:
        tower = self.tower
        return list(dict.fromkeys(every((tower.first, tower.layer, tower.last, tower.prediction))))

    @cached_property
    def roles(self) -> dict[str, Pattern]:
        """Each role that a model of this family can have."""
        return {name: pattern for part in self.parts for name, pattern in part.roles.items()}

    @cached_property
    def layer_roles(self) -> set[str]:
        return {name for part in every(self.tower.layer) for name in part.roles}

    @cached_property
    def prediction_roles(self) -> set[str]:
        """The roles that only its prediction layers have."""
        held = {name for part in every(self.tower.prediction) for name in part.roles}
        return held - self.layer_roles

    def roles_with(self, trait: Trait) -> set[str]:
        return {name for name, pattern in self.roles.items() if pattern.traits & trait}

    @property
    def sparse(self) -> bool:
        return bool(self.roles_with(Trait.EXPERT))

    @property
    def required_roles(self) -> set[str]:
        optional = {role for roles in self.optional for role in roles.split()}
        return (
            self.roles.keys() - optional - self.prediction_roles - self.roles_with(Trait.OPTIONAL)
        )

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
