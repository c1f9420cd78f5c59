"""GLM-5-Next in `hf`, and through a GGUF. tests/families/newer runs that file."""

import pytest

import refold
from refold.model.facts import resolve
from tests.families import glm5_next, test_defaults, tiny, wrapped
from tests.support import adapters, models
from tests.support.models import torch


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return glm5_next.save(tmp_path_factory.mktemp("glm5_next") / "hf")


def assert_same(folder, model):
    torch.testing.assert_close(wrapped.load(folder).state_dict(), model.state_dict())
    torch.testing.assert_close(models.logits(wrapped.load(folder)), models.logits(model))


def test_an_empty_config_is_the_classs_own():
    family, stock = tiny.LOADABLE[glm5_next.NAME], test_defaults.stock_config(glm5_next.NAME)
    ours, theirs = resolve(family, {}), resolve(family, stock)
    assert (ours.maths, ours.geometry) == (theirs.maths, theirs.geometry)


def test_transformers_loads_fused_experts(folder, tmp_path):
    report = refold.convert(folder, tmp_path / "fused", experts="fused", verify=True)
    assert report.family == glm5_next.NAME
    assert_same(tmp_path / "fused", wrapped.load(folder))


def test_its_gguf_cannot_come_back_alone(folder, tmp_path):
    refold.convert(folder, tmp_path / "text.gguf", text_only=True, verify=True)
    with pytest.raises(refold.RefoldError, match="only inside its multimodal model"):
        refold.convert(tmp_path / "text.gguf", tmp_path / "alone")


def test_a_merge_is_pefts(folder, tmp_path):
    settings = {"target_modules": "all-linear", "task_type": None}
    tuned = adapters.train(wrapped.load(folder), tmp_path / "adapter", **settings)
    refold.convert(folder, tmp_path / "merged", lora=tmp_path / "adapter", dtype="f32")
    merged = wrapped.load(tmp_path / "merged")
    torch.testing.assert_close(merged.state_dict(), tuned.merge_and_unload().state_dict())
