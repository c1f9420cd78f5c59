"""MLC's model types, gathered from the families and the dialects."""

from collections.abc import Iterator
from typing import NamedTuple

from refold.families import mentioning
from refold.families.common.mlc import InMlc
from refold.families.dialects import DIALECTS
from refold.model.family import Family
from refold.model.mapping.table import Table


class ModelType(NamedTuple):
    spelling: InMlc
    family: Family  # what it is read as

    @property
    def name(self) -> str:
        return self.spelling.name

    @property
    def table(self) -> Table:
        return self.spelling.table(self.family)


def model_types(word: object = None) -> Iterator[ModelType]:
    """Yield every type, or at least those that may be called `word`."""
    for family in mentioning(word):
        if spelling := family.spelling(InMlc):
            yield ModelType(spelling, family)
    for dialect in DIALECTS.values():
        if dialect.mlc:
            yield ModelType(dialect.mlc, dialect.family)


def type_named(name: object) -> ModelType | None:
    return next((kind for kind in model_types(str(name)) if kind.name == name), None)
