"""What a dialect states: one table, one config map, and how to recognise them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from refold.containers.documents import Document
from refold.families.common.mlc import InMlc
from refold.model.config import Config
from refold.model.facts import same_code
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigMap, Facts
from refold.model.mapping.table import Table, roles_in
from refold.model.part import Formula
from refold.tensors.tensor import Tensors


@dataclass(eq=False)
class Dialect:
    name: str
    summary: str
    family: Family  # what it is read as; any family that computes the same may be written to it
    table: Table
    config: ConfigMap
    model_types: Collection[str] = ()  # what its config calls it
    claims: Callable[[Document], bool] | None = None  # for a config that has no model_type
    telltale: str | None = None  # the end of a name that only this dialect has
    stores_tied_head: bool = False
    normalizes_head: bool = False  # its code can divide each row of the head by its length
    other_families: Collection[Family] = ()  # those that its config can imply
    older: Mapping[str, str] = field(default_factory=dict)  # a piece of a name: today's
    # Keys of its config that the tensors know better, given the config, its facts and the ranks.
    measured: Callable[[Document, Config, list[Tensors]], Document] | None = None
    warnings: Mapping[str, Formula] = field(default_factory=dict)  # each with its test of the facts
    mlc: InMlc | None = None  # the type that MLC's own converter gives it

    def holds(self, family: Family) -> bool:
        return family in self.other_families or (
            roles_in(self.table) >= family.required_roles
            and family.roles.keys() >= self.family.required_roles
            and family.required_biases == self.family.required_biases
            and same_code(family, self.family)
        )

    def recognises(self, native: Document) -> bool:
        return self.claims(native) if self.claims else native.get("model_type") in self.model_types

    def read_config(
        self, native: Document, ranks: list[Tensors], where: str
    ) -> tuple[Config, Facts]:
        """Return the facts that a config states, and guesses at others. `ranks` may be empty."""
        stated = self.config.read(native, where)
        if self.measured and (changes := self.measured(native, stated, ranks or [{}])):
            stated = self.config.read(native | changes, where)
        return {"model_type": self.family.name} | stated, self.config.guessed(stated)
