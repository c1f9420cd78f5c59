"""Roles that a GGUF holds as other numbers. tests/families/newer has llama.cpp judge them."""

import numpy as np
import pytest

import refold
from tests.families import only_wrapped, tiny
from tests.layouts.gguf import home_made
from tests.support import models

SCALING = "model.layers.1.post_mlp_residual_scale."


@pytest.fixture(scope="module")
def zaya(tmp_path_factory):
    return tiny.save("zaya", tmp_path_factory.mktemp("zaya") / "hf")


def test_diff_says_what_it_compared_as_stored_and_finds_a_change(zaya, tmp_path):
    assert refold.convert(zaya, tmp_path / "model.gguf", verify=True).mended == ["recoded"]
    report = refold.diff(zaya, tmp_path / "model.gguf")
    assert report.passed
    assert any("compared in that form" in warning for warning in report.warnings)

    tensors = models.tensors(zaya)
    tensors[SCALING + "hidden_states_bias"][7] += 0.01
    changed = models.save(tmp_path / "changed", tensors, models.config_of(zaya))
    assert not refold.diff(changed, tmp_path / "model.gguf").passed


def test_an_offset_comes_back_where_one_scale_is_zero(zaya, tmp_path):
    tensors = models.tensors(zaya)
    tensors[SCALING + "residual_scale"][:9] = 0
    tensors[SCALING + "hidden_states_scale"][5:20] = 0
    source = models.save(tmp_path / "hf", tensors, models.config_of(zaya))
    refold.convert(source, tmp_path / "model.gguf", set={"tokenizer.ggml.model": "none"})
    refold.convert(tmp_path / "model.gguf", tmp_path / "back")
    back, original = (models.logits(tiny.load("zaya", f)) for f in (tmp_path / "back", source))
    assert tiny.error(back, original) < 1e-5


def test_a_dry_run_plans_the_same_file(zaya, tmp_path):
    planned = refold.convert(zaya, tmp_path / "model.gguf", dry_run=True)
    assert planned.bytes == refold.convert(zaya, tmp_path / "model.gguf").bytes


def test_coefficients_that_no_gate_gives_are_refused(tmp_path):
    refold.convert(
        only_wrapped.save_muse_spark(tmp_path / "hf"), tmp_path / "a.gguf", text_only=True
    )
    wrong = {"blk.1.ffn_resid_alpha.weight": np.full(256, 0.5, np.float32)}
    home_made.rewrite(tmp_path / "a.gguf", tmp_path / "b.gguf", tensors=wrong)
    with pytest.raises(refold.RefoldError, match="no muse_spark_text model has these values"):
        refold.convert(tmp_path / "b.gguf", tmp_path / "c.gguf")
