"""Muse Glimmer's language model, which transformers has only beside its vision tower."""

import pytest

import refold
from tests.conformance import checks, tiny, wrapped
from tests.conformance.test_dense_wrapped import save_muse_glimmer
from tests.newer import library
from tests.newer.test_families import IDS
from tests.support import llama_cpp, models


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_muse_glimmer(tmp_path_factory.mktemp("muse") / "hf")


def test_it_computes_the_logits_of_transformers(folder, tmp_path):
    refold.convert(folder, tmp_path / "f32.gguf", dtype="f32", text_only=True)
    expected = models.logits(wrapped.load(folder), [IDS])[0]
    assert tiny.error(library.logits(tmp_path / "f32.gguf", IDS), expected) < checks.BOUND


def test_its_converter_writes_the_same_tensors(folder, tmp_path):
    refold.convert(folder, tmp_path / "ours.gguf", text_only=True)
    theirs = library.convert(folder, tmp_path / "theirs.gguf")
    llama_cpp.assert_same_tensors(tmp_path / "ours.gguf", theirs)
    assert refold.diff(tmp_path / "ours.gguf", theirs).config == []
