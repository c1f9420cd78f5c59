"""A multimodal model whose processor was not saved, on its way to a GGUF."""

import shutil
from dataclasses import replace

import pytest

import refold
from tests.families import tiny
from tests.support import llama_cpp, models, oracles

PREPROCESSOR = "preprocessor_config.json"
SETUP = tiny.listed("WRAPPED")["gemma3"]


def without_processor(setup, root):
    whole = setup.save(root / "whole")
    return whole, shutil.copytree(whole, root / "run", ignore=shutil.ignore_patterns(PREPROCESSOR))


def stated_mean(root):
    return llama_cpp.metadata(root / "mmproj-m.gguf")["clip.vision.image_mean"][1]


def test_a_tower_of_no_release_is_refused_until_the_base_supplies_its_settings(tmp_path):
    whole, run = without_processor(SETUP, tmp_path)
    with pytest.raises(refold.RefoldError, match=r"(?s)--base.*--text-only.*--accept preprocessor"):
        refold.convert(run, tmp_path / "m.gguf")
    refold.convert(run, tmp_path / "text.gguf", text_only=True)
    assert not refold.convert(run, tmp_path / "m.gguf", base=whole).caveats
    trained_with = models.config_of(whole, PREPROCESSOR)["image_mean"]
    assert stated_mean(tmp_path) == pytest.approx(trained_with)
    assert trained_with != [0.5] * 3


def test_a_tower_of_a_releases_width_gets_the_releases_settings(tmp_path):
    released = models.config_of(oracles.file(oracles.REAL / "gemma-3-27b"))["vision_config"]
    vision = SETUP.config["vision_config"] | {"hidden_size": released["hidden_size"]}
    setup = replace(SETUP, config=SETUP.config | {"vision_config": vision})
    report = refold.convert(without_processor(setup, tmp_path)[1], tmp_path / "m.gguf")
    assert not report.caveats
    assert stated_mean(tmp_path) == list(models.transformers.Gemma3ImageProcessorPil().image_mean)


def test_weights_that_take_no_prompt_yet_are_written_with_a_caveat(tmp_path):
    _, run = without_processor(SETUP, tmp_path)
    for path in run.glob("tokenizer*"):
        path.unlink()
    report = refold.convert(run, tmp_path / "m.gguf", verify=True)
    assert (report.caveats, report.verified) == (["preprocessor"], "close")
