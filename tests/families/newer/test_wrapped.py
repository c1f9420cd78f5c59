"""Language models that transformers has only beside a vision tower."""

import shutil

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


def converted(folder, path):
    if not (params := folder.with_name("params.json")).exists():
        is_step = models.config_of(folder)["model_type"] == "step3p7"
        return library.convert(folder, path, raw_config=is_step)
    (mistral := path.with_name("mistral")).mkdir()
    shutil.copy(params, mistral)
    shutil.copy(folder / "model.safetensors", mistral / "consolidated.safetensors")
    return library.convert(mistral, path, "--mistral-format")


def test_it_comes_back_beside_its_towers(folder, tmp_path):
    refold.convert(folder, tmp_path / "ours.gguf", text_only=True)
    refold.convert(tmp_path / "ours.gguf", tmp_path / "back", base=folder)
    back, original = (models.logits(wrapped.load(f), [IDS])[0] for f in (tmp_path / "back", folder))
    assert tiny.error(back, original) < 1e-4


def test_q4_k_m_has_its_types(folder, tmp_path):
    library.assert_same_types(folder, tmp_path, text_only=True)


def test_its_converter_writes_the_same_tensors(folder, tmp_path):
    refold.convert(folder, tmp_path / "ours.gguf", text_only=True)
    theirs = converted(folder, tmp_path / "theirs.gguf")
    library.assert_same_tensors(tmp_path / "ours.gguf", theirs)
    assert refold.diff(tmp_path / "ours.gguf", theirs).config == []
