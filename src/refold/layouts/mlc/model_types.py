"""MLC's model types, gathered from the families and the dialects."""

from collections.abc import Iterator
from typing import NamedTuple

from refold.catalog import all_families, families_called, family_named
from refold.model.family import Family, with_norm_offsets
from refold.model.mapping.config_map import ConfigMap
from refold.model.rows import Table, only, without
from refold.model.spelling import Spelling
from refold.spellings.dialects import DIALECTS
from refold.spellings.heads import NONE, variants


class ModelType(NamedTuple):
    spelling: Spelling
    family: Family  # what it is read as

    @property
    def name(self) -> str:
        return self.spelling.name

    @property
    def table(self) -> Table:
        rows = only(self.spelling.rows, self.family.roles)
        return with_norm_offsets(
            without(rows, "head") if self.spelling.head == "tied" else rows, self.family
        )

    @property
    def config(self) -> ConfigMap:
        return ConfigMap(self.spelling.keys, assumes=self.spelling.assumes)


def model_types(word: object = None) -> Iterator[ModelType]:
    """Yield every type, or at least those that may be called `word`."""
    for family in all_families().values() if word is None else families_called(word):
        for spelling in family.spellings("mlc"):
            yield ModelType(spelling, variants(family)[NONE] if spelling.head == "none" else family)
    for dialect in DIALECTS.values():
        if dialect.mlc and (read_as := family_named(dialect.family)):
            yield ModelType(dialect.mlc, read_as)


def type_named(name: object) -> ModelType | None:
    return next((kind for kind in model_types(str(name)) if kind.name == name), None)
