"""Real weights in each type, against `mlx_lm.convert`."""

import pytest

import refold
from tests.layouts.mlx import engine
from tests.support import cli, oracles

mlx_lm = oracles.module("mlx_lm")
TYPES = {
    **{f"q{bits}": {"bits": bits} for bits in (2, 3, 5, 6, 8)},
    **{mode: {"mode": mode} for mode in ("mxfp4", "nvfp4", "mxfp8")},
    **{f"mixed_{bits}": {"recipe": f"mixed_{bits}"} for bits in ("2_6", "3_4", "3_6", "4_6")},
}


@pytest.fixture(scope="module")
def theirs(smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlx") / "q4"
    mlx_lm.convert(str(smollm), str(folder), quantize=True)
    return folder


def test_four_bits_have_the_tensors_and_the_text_of_mlx_lm(smollm, theirs, tmp_path):
    refold.convert(smollm, tmp_path / "ours", to="mlx", quant="q4", verify=True)
    engine.assert_same_tensors(tmp_path / "ours", theirs)
    prompt = "The capital of France is"
    texts = [
        mlx_lm.generate(*mlx_lm.load(str(folder)), prompt, max_tokens=2)
        for folder in (tmp_path / "ours", theirs)
    ]
    assert texts[0] == texts[1] != ""


def test_its_conversion_is_recognised_and_judged(smollm, theirs):
    found = cli.run("inspect", theirs, "--check", "--json").json
    assert (found["layout"], found["parameters"], found["problems"]) == ("mlx", 134_515_008, [])
    report = cli.run("diff", smollm, theirs, "--json").json
    assert (report["tensors"], report["mismatches"]) == (272, [])
    # mlx-lm saves the tokenizer through transformers, which no longer cuts numbers into digits.
    assert [each["key"] for each in report["config"]] == ["tokenizer.pre_tokenizer"]


@pytest.fixture(scope="module")
def shallow(smollm, tmp_path_factory):
    """Nine layers reach each case of a recipe. The benchmark compares all thirty."""
    folder = tmp_path_factory.mktemp("mlx") / "hf"
    refold.convert(smollm, folder, layers="0-8")
    return folder


@pytest.mark.parametrize("quant", TYPES)
def test_each_other_type_has_its_tensors(quant, shallow, tmp_path):
    refold.convert(shallow, tmp_path / "ours", to="mlx", quant=quant)
    theirs = engine.convert(shallow, tmp_path / "theirs", **TYPES[quant])
    engine.assert_same_tensors(tmp_path / "ours", theirs)
    engine.utils.load_model(tmp_path / "ours", lazy=True)
