"""A result that is right only in its usual use says so, and is never called identical."""

import shutil

import pytest

import refold
from tests.families import tiny
from tests.support import models
from tests.support.cli import run


@pytest.fixture
def folder(tmp_path):
    return tiny.save("llama", tmp_path / "hf")


def test_a_part_in_a_subfolder_is_named_with_and_without_a_verdict(folder, tmp_path):
    assert "Verified: identical" in run("convert", folder, tmp_path / "whole", "--verify").stdout
    (folder / "vocoder").mkdir()
    shutil.copy(folder / "model.safetensors", folder / "vocoder")
    for name, flags in {"plain": [], "verified": ["--verify"]}.items():
        said = run("convert", folder, tmp_path / name, *flags).stdout
        assert "what the warnings say of: subfolders." in said
        assert "identical" not in said
        assert "No step is lossy" not in said
    said = run("convert", folder, tmp_path / "json", "--verify", "--json").json
    assert (said["caveats"], said["verified"]) == (["subfolders"], "close")


def test_a_set_names_its_caveats_again_when_its_outputs_are_kept(folder, tmp_path):
    (folder / "vocoder").mkdir()
    shutil.copy(folder / "model.safetensors", folder / "vocoder")
    for _ in range(2):
        said = run("convert", folder, tmp_path / "m-{quant}.gguf", "--quant", "f32,q8_0").stdout
        assert said.count("what the warnings say of: subfolders.") == 1
    assert "kept 2" in said


def test_a_file_that_only_newer_builds_run_right(tmp_path):
    source = tiny.save("glm_moe_dsa", tmp_path / "hf", index_topk=8)
    report = refold.convert(source, tmp_path / "m.gguf", verify=True)
    assert (report.caveats, report.verified) == (["index_topk"], "close")


def test_renumbered_layers_of_an_unknown_architecture(tmp_path):
    config = models.transformers.XGLMConfig(
        vocab_size=50, d_model=32, ffn_dim=48, num_layers=3, attention_heads=2
    )
    models.transformers.XGLMForCausalLM(config).save_pretrained(source := tmp_path / "source")
    assert refold.convert(source, tmp_path / "first", layers="0-1").caveats == []
    assert refold.convert(source, tmp_path / "last", layers="1-2").caveats == ["layer_numbers"]
