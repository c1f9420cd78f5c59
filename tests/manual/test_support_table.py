"""The support table is current, and leaves out no type that transformers and llama.cpp share."""

import csv

from tests.families import tiny
from tests.manual import flag_reference
from tests.manual.support_table import PAGE, is_known, page
from tests.support import oracles


def test_the_reference_of_flags_is_current():
    assert flag_reference.PAGE.read_text() == flag_reference.page(), "run scripts/generate"


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "run scripts/generate"


def test_each_shared_type_is_known_or_has_a_reason():
    with oracles.file(oracles.REAL.parent / "formats" / "census.tsv").open() as file:
        names = [row["model_type"] for row in csv.DictReader(file, delimiter="\t")]
    assert [n for n in names if not is_known(n) and n not in tiny.listed("UNSUPPORTED")] == []
