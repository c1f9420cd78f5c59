"""`--layers`: the cut model computes what the chosen layers do, by transformers' word."""

import pytest

import refold
from refold.model.options import parse_layers
from tests.compare.faults import kinds, load, name, random_llama, save
from tests.families import checks, tiny
from tests.support import cli, models
from tests.support.models import torch

# Each has another way in which its layers differ.
CUTS = {
    "llama": ("1,3", {}),
    "gemma2": ("0,3", {}),
    "gemma3_text": ("0-5", {"num_hidden_layers": 7, "layer_types": None}),
    "deepseek_v3": ("0,2-3", {}),
    "qwen3_moe": ("1-2", {"mlp_only_layers": [1]}),
    "qwen3_5_text": ("0-3", {"num_hidden_layers": 8, "layer_types": None}),
}


def logits_with_only(model, kept):
    """The other layers pass their input on."""
    for number, layer in enumerate(model.model.layers):
        if number not in kept:
            layer.forward = lambda hidden, *_, **__: hidden
    return models.logits(model)


@pytest.mark.parametrize("family", CUTS)
def test_the_cut_model_is_those_layers(family, tmp_path):
    ranges, changes = CUTS[family]
    source = tiny.save(family, tmp_path / "hf", **{"num_hidden_layers": 4} | changes)
    kept = parse_layers(ranges)
    report = refold.convert(source, tmp_path / "cut", layers=ranges, verify=True)
    assert any("for debugging" in text for text in report.lossy)
    expected = logits_with_only(tiny.load(family, source), kept)
    torch.testing.assert_close(models.logits(tiny.load(family, tmp_path / "cut")), expected)

    if "mlp_only_layers" in changes:  # which a GGUF cannot state
        return
    refold.convert(source, whole := tmp_path / "whole.gguf")
    refold.convert(whole, tmp_path / "cut.gguf", layers=ranges, verify=True)
    assert refold.diff(tmp_path / "cut", tmp_path / "cut.gguf").passed
    assert refold.diff(source, tmp_path / "cut.gguf", layers=ranges).passed
    assert checks.llama_cpp_error(family, tmp_path / "cut", tmp_path / "f32.gguf") < checks.BOUND


def test_losing_a_kind_of_layer_is_a_warning(tmp_path):
    source = tiny.save("gemma2", tmp_path / "hf")
    [warning] = refold.convert(source, tmp_path / "cut", layers="0").warnings
    assert "keeps no full_attention layer" in warning


def test_a_scale_that_depends_on_the_depth_is_a_warning(tmp_path):
    source = tiny.save("minicpm3", tmp_path / "hf")
    [warning] = refold.convert(source, tmp_path / "cut", layers="0").warnings
    assert "scale_depth" in warning


def test_only_lists_of_the_decoders_layers_are_cut(tmp_path):
    tensors, _ = random_llama(num_hidden_layers=2)
    text = {"block_kinds": ["a", "b"]}
    config = {"model_type": "novel", "image_grid": [7, 9], "text_config": text}
    refold.convert(save(tmp_path / "a", tensors, config), tmp_path / "b", layers="1")
    assert load(tmp_path / "b")[1] == config | {"text_config": text | {"block_kinds": ["b"]}}


def test_an_unknown_architecture_is_cut_by_its_names(tmp_path):
    tensors, config = random_llama(num_hidden_layers=4)
    config |= {"model_type": "novel", "layer_types": list("abcd"), "first_k_dense_replace": 2}
    tensors["mtp.0.weight"] = tensors[name(0, "q")]
    refold.convert(save(tmp_path / "a", tensors, config), tmp_path / "b", layers=[1, 3])
    cut, stated = load(tmp_path / "b")
    changes = {"num_hidden_layers": 2, "layer_types": ["b", "d"], "first_k_dense_replace": 1}
    assert stated == config | changes
    assert len(cut) == 3 + 2 * 9 and (cut[name(1, "up")] == tensors[name(3, "up")]).all()


@pytest.mark.parametrize("flags", [{}, {"bytes": True}])
def test_diff_reads_only_those_layers(tmp_path, flags):
    tensors, config = random_llama(num_hidden_layers=4)
    a = save(tmp_path / "a", tensors, config)
    b = save(tmp_path / "b", tensors | {name(2, "up"): -tensors[name(2, "up")]}, config)
    report = refold.diff(a, b, layers="0-1,3", **flags)
    assert (report.verdict, report.tensors) == ("identical", 30)
    assert "other layers" in report.not_compared
    assert list(kinds(refold.diff(a, b, layers="2-3", **flags))) == [name(2, "up")]


@pytest.mark.parametrize(
    ("ranges", "change", "words"),
    [
        ("3-1", {}, "rising ranges"),
        ("", {}, "empty value"),
        ("0,4", {}, "no layer 4"),
        ("1", {"model_type": "novel", "sliding_window_pattern": 2}, "repeat every 2"),
        ("0", {"model_type": "novel", "num_kv_shared_layers": 2}, "do not stand alone"),
    ],
)
def test_refusals(tmp_path, ranges, change, words):
    source = save(tmp_path / "a", *random_llama(num_hidden_layers=4, hidden_size=64, **change))
    result = cli.run("convert", source, tmp_path / "b", "--layers", ranges)
    assert result.status == 2 and words in result.stderr and not (tmp_path / "b").exists()
