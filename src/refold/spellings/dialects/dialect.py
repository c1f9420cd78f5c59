"""A dialect: a layout that is only another spelling of one family, with a config of its own."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

from refold.containers.documents import Document
from refold.model.config import Config, Facts
from refold.model.mapping.config_map import ConfigMap
from refold.model.rows import Table
from refold.model.spelling import Spelling
from refold.tensors.tensor import Tensors


@dataclass(frozen=True, eq=False, kw_only=True)
class Dialect:
    spelling: Spelling  # its name is the layout's, and `claims` is for a config with no model_type
    summary: str
    family: str  # what it is read as. A family that computes the same may list it too
    reading: ConfigMap = field(
        default_factory=ConfigMap
    )  # of the config, besides the spelling's keys
    model_types: Collection[str] = ()  # what its config calls it
    telltale: str | None = None  # the end of a name that only this dialect has
    normalizes_head: bool = False  # its code can divide each row of the head by its length
    # Keys of its config that the tensors know better, given the config, its facts and the ranks.
    measured: Callable[[Document, Config, list[Tensors]], Document] | None = None
    mlc: Spelling | None = None  # the type that MLC's own converter gives it

    @property
    def name(self) -> str:
        return self.spelling.name

    @property
    def table(self) -> Table:
        return self.spelling.rows

    @cached_property
    def config(self) -> ConfigMap:
        return replace(self.reading, keys=self.spelling.keys, assumes=self.spelling.assumes)

    def recognises(self, native: Document) -> bool:
        claims = self.spelling.claims
        return claims(native) if claims else native.get("model_type") in self.model_types

    def read_config(
        self, native: Document, ranks: list[Tensors], where: str
    ) -> tuple[Config, Facts]:
        """Return the facts that a config states, and guesses at others. `ranks` may be empty."""
        stated = self.config.read(native, where)
        if self.measured and (changes := self.measured(native, stated, ranks or [{}])):
            stated = self.config.read(native | changes, where)
        return {"model_type": self.family} | stated, self.config.guessed(stated)
