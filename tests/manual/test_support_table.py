"""The support table is current, and leaves out no type that transformers and llama.cpp share."""

import csv

from refold.catalog import family_named, multimodal_of
from tests.families import tiny
from tests.manual.support_table import PAGE, page
from tests.support import oracles


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "run: python -m tests.manual.support_table"


def test_each_shared_type_is_known_or_has_a_reason():
    with oracles.file(oracles.REAL.parent / "formats" / "census.tsv").open() as file:
        names = [row["model_type"] for row in csv.DictReader(file, delimiter="\t")]
    known = {name for name in names if family_named(name) or multimodal_of({"model_type": name})}
    assert set(names) - known == tiny.listed("UNSUPPORTED").keys() & names
