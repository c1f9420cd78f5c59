"""The families that only a newer llama.cpp runs, against that library and its converter.

`NEWER` in a module of tests/families/settings lists them, each with the changes that its tiny
config needs here. `ALSO_NEWER` lists those of which the older build computes only a part.
`AS_RELEASED` gives a function that makes the saved folder look like a release, where the converter
reads nothing else.
"""

import pytest

import refold
from tests.families import checks, tiny
from tests.families.newer import library
from tests.support import models

IDS = [(37 * i * i + 11 * i + 5) % 590 for i in range(40)]
CHANGES = tiny.listed("NEWER") | tiny.listed("ALSO_NEWER")


@pytest.fixture(scope="module", params=CHANGES)
def saved(request, tmp_path_factory):
    name = request.param
    return name, tiny.save(name, tmp_path_factory.mktemp(name) / "hf", **CHANGES[name])


def test_it_computes_the_logits_of_transformers(saved, tmp_path):
    name, folder = saved
    refold.convert(folder, tmp_path / "f32.gguf", dtype="f32")
    model = tiny.load(name, folder, **tiny.listed("AS_RUN").get(name, {}))
    actual = library.logits(tmp_path / "f32.gguf", IDS, flash=name in tiny.listed("NEEDS_FLASH"))
    assert tiny.error(actual, models.logits(model, [IDS])[0]) < checks.BOUND


def test_q4_k_m_has_its_types(saved, tmp_path):
    library.assert_same_types(saved[1], tmp_path)


def test_its_converter_writes_the_same_tensors(saved, tmp_path):
    name, folder = saved
    tiny.listed("AS_RELEASED").get(name, lambda _: None)(folder)
    refold.convert(folder, tmp_path / "ours.gguf")
    raw = name in tiny.listed("RAW_CONFIG")
    theirs = library.convert(folder, tmp_path / "theirs.gguf", raw_config=raw)
    library.assert_same_tensors(tmp_path / "ours.gguf", theirs)
    assert refold.diff(folder, theirs).passed
