"""A file that belongs to a model reaches the output, or the report names it."""

import json
import shutil

import pytest

import refold
from tests.support import cli, models
from tests.support.files import contents
from tests.support.models import torch

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "ab" * 32 + "\nsize 499723\n"


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def add_weights(folder):
    return models.save(folder, {"linear.weight": torch.ones(3, 2)}, {"bias": False})


@pytest.mark.parametrize("cause", ["LFS pointer", "empty", "HTML", "blobs/1f, which is missing"])
def test_a_tokenizer_that_cannot_be_had_is_refused_for_every_target(model, tmp_path, cause):
    if "missing" in cause:
        (model / "tokenizer.model").symlink_to("../blobs/1f")
    else:
        text = {"LFS pointer": POINTER, "empty": "", "HTML": "<!DOCTYPE html>"}[cause]
        (model / "tokenizer.model").write_text(text)
    for to in ("hf", "gguf", "mlx", "megatron"):
        with pytest.raises(refold.RefoldError, match=f"tokenizer.model: .*{cause}"):
            refold.convert(model, tmp_path / "out", to=to)
    refold.convert(model, tmp_path / "out", accept="tokenizer")
    assert "tokenizer.model" not in contents(tmp_path / "out")
    checked = cli.run("inspect", model, "--check", "--json")
    assert [cause in problem for problem in checked.json["problems"]] == [True]


@pytest.mark.parametrize("name", ["preprocessor_config.json", "modeling_x.py", "loss.png"])
def test_another_pointer_is_refused_if_an_engine_may_load_the_file(model, tmp_path, name):
    (model / name).write_text(POINTER)
    report = refold.convert(model, tmp_path / "out", accept="side_files")
    assert report.accepted == ["side_files"] * (name != "loss.png")
    assert any(name in text for text in report.warnings)


def test_the_tokenizer_of_a_base_is_held_to_the_same(model, tiny, tmp_path):
    (model / "tokenizer.json").write_text(POINTER)
    with pytest.raises(refold.RefoldError, match=r"tokenizer\.json: a Git LFS pointer"):
        refold.convert(tiny("llama"), tmp_path / "out", base=model, dry_run=True)
    own = shutil.copytree(tiny("llama"), tmp_path / "own")
    (own / "tokenizer_config.json").write_text("{}")
    refold.convert(own, tmp_path / "out", base=model, dry_run=True)


def test_weights_that_are_a_broken_link_say_so(model):
    (model / "model.safetensors").unlink()
    (model / "model.safetensors").symlink_to("../blobs/2e")
    for source in (model, model / "model.safetensors"):
        with pytest.raises(refold.RefoldError, match="blobs/2e, which is missing"):
            refold.open(source)


def test_the_modules_of_a_sentence_transformer_travel_whole(model, tmp_path):
    dense = add_weights(model / "2_Dense")
    (model / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "2_Dense"}]))
    report = refold.convert(model, tmp_path / "out", max_shard_size="100KB")
    assert contents(tmp_path / "out/2_Dense") == contents(dense)
    assert not any("2_Dense" in text for text in report.warnings)


def test_other_subfolders_with_weights_are_named(model, tmp_path):
    add_weights(model / "speech/codec")
    add_weights(model / "checkpoint-20")
    (model / "plots").mkdir()
    (model / "plots/loss.png").touch()
    report = refold.convert(model, tmp_path / "out", dry_run=True)
    assert any("weights or tokenizer in speech/." in text for text in report.warnings)
    assert "Left out other copies of the model: checkpoint-20/" in report.notes


def test_files_that_describe_another_layout_stay_behind(model, tmp_path):
    for name in ("params.json", "quantization_config.json", "NOTICE"):
        (model / name).write_text("{}")
    refold.convert(model, tmp_path / "out")
    assert contents(tmp_path / "out").keys() == contents(model).keys() - {
        "params.json",
        "quantization_config.json",
    }
