"""Language models that transformers has only beside a vision tower."""

import pytest

import refold
from tests.families import checks, tiny, wrapped
from tests.families.newer import library
from tests.families.newer.test_families import IDS
from tests.families.only_wrapped import NEWER
from tests.support import models


@pytest.fixture(scope="module", params=NEWER.values())
def folder(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("wrapped") / "hf")


def test_it_computes_the_logits_of_transformers(folder, tmp_path):
    refold.convert(folder, tmp_path / "f32.gguf", dtype="f32", text_only=True)
    expected = models.logits(wrapped.load(folder), [IDS])[0]
    assert tiny.error(library.logits(tmp_path / "f32.gguf", IDS), expected) < checks.BOUND


def test_its_converter_writes_the_same_tensors(folder, tmp_path):
    refold.convert(folder, tmp_path / "ours.gguf", text_only=True)
    is_step = models.config_of(folder)["model_type"] == "step3p7"
    theirs = library.convert(folder, tmp_path / "theirs.gguf", raw_config=is_step)
    library.assert_same_tensors(tmp_path / "ours.gguf", theirs)
    assert refold.diff(tmp_path / "ours.gguf", theirs).config == []
