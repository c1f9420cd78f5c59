"""What an architecture is: its roles, its config's defaults, and its names in transformers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from refold.mapping.table import Table, as_row
from refold.model.config import Config
from refold.model.roles import ROLES


@dataclass(frozen=True, eq=False)
class Family:
    name: str  # transformers' `model_type`
    architecture: str  # transformers' class
    block: str  # families of one block compute the same thing from the same roles and facts
    names: Table
    defaults: Mapping[str, Any]  # the config class's own; a key that is not here is not read
    # Roles that have a bias, and roles that exist at all: always, or when a config key is true.
    biases: Mapping[str, str | bool] = field(default_factory=dict)
    optional: Mapping[str, str] = field(default_factory=dict)
    expert_forms: Mapping[str, Table] = field(default_factory=dict)  # the released form first
    older_names: tuple[Table, ...] = ()  # tables that transformers once wrote, for reading
    loadable_forms: tuple[str, ...] = ("fused", "split")  # those that transformers reads
    axes: Mapping[str, str] = field(default_factory=dict)  # where they differ from ROLES
    aliases: Mapping[str, str] = field(default_factory=dict)  # config key: the fact that it states
    derive: Callable[[Config], Config] | None = None  # facts that the config class works out
    maths: tuple[str, ...] = ()  # facts of this family alone that change its logits
    norm_offset: float = 0.0  # a norm multiplies by its weight plus this
    unloadable: str | None = None  # why stock transformers has no class for it

    def table(self, form: str | None = None) -> Table:
        """The `hf` table, with experts in this form."""
        experts = self.expert_forms[form or next(iter(self.expert_forms))] if self.sparse else {}
        return {**self.names, **experts}

    @property
    def sparse(self) -> bool:
        return bool(self.expert_forms)

    @cached_property
    def roles(self) -> dict[str, str]:
        """Each role that the family can have, with its axes."""
        held = {role for row in self.table().values() for role in as_row(row).roles}
        return {role: self.axes.get(role, axes) for role, axes in ROLES.items() if role in held}

    @property
    def required_roles(self) -> set[str]:
        return self.roles.keys() - {role for roles in self.optional for role in roles.split()}

    @property
    def required_biases(self) -> set[str]:
        return {role for roles, on in self.biases.items() if on is True for role in roles.split()}
