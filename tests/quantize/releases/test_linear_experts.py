"""Experts with a linear module each, in families whose own form is another."""

import pytest

import refold
from tests.families import tiny
from tests.quantize.releases import quantizers as made
from tests.quantize.releases.quantizers import torch
from tests.support import models

BLOCK = (32, 32)


def save_linearized(name, folder):
    """As llm-compressor does, from the modules in memory. Returns the model that it decodes to."""
    source = tiny.save(name, folder.with_name("plain"))
    model, stored = tiny.load(name, source), models.tensors(source)
    stored = {k: v for k, v in stored.items() if ".experts." not in k and "put_linear" not in k}
    for number, layer in enumerate(model.model.layers):
        [experts] = (module for key, module in layer.named_modules() if key.endswith(".experts"))
        for expert, gate_up in enumerate(experts.gate_up_proj.data):
            weights = (*gate_up.chunk(2), experts.down_proj.data[expert])
            for role, weight in zip(("gate", "up", "down"), weights, strict=True):
                parts, decoded = made.fp8(weight, BLOCK)
                weight.copy_(decoded)
                module = f"model.layers.{number}.block_sparse_moe.experts.{expert}.{role}_proj"
                stored |= {f"{module}.{leaf}": part for leaf, part in parts.items()}
    scheme = {"quantization_config": made.fp8_scheme(BLOCK)}
    models.save(folder, stored, models.config_of(source) | scheme)
    return model


@pytest.mark.parametrize("name", ["granitemoe", "minimax_m2"])
def test_such_a_release_is_decoded_copied_and_imitated(tmp_path, name):
    release = tmp_path / "release"
    model = save_linearized(name, release)
    refold.convert(release, tmp_path / "decoded", dtype="f32", verify=True)
    assert torch.equal(models.logits(tiny.load(name, tmp_path / "decoded")), models.logits(model))
    refold.convert(release, tmp_path / "copy", max_shard_size="1MB")
    models.assert_same_bits(models.tensors(tmp_path / "copy"), models.tensors(release))
    refold.convert(tmp_path / "plain", tmp_path / "like", quant="base", base=release, verify=True)
    like = models.tensors(tmp_path / "like")
    assert like.keys() == models.tensors(release).keys()
    assert refold.diff(tmp_path / "like", release).passed


@pytest.mark.parametrize("quant", ["fp8", "int8"])
def test_experts_that_transformers_loads_only_fused_are_not_skipped(tmp_path, quant):
    sizes = {"intermediate_size": 128, "num_key_value_heads": 4, "num_hidden_layers": 1}
    source = tiny.save("granitemoe", tmp_path / "in", **sizes)
    with pytest.raises(refold.RefoldError, match="--accept experts"):
        refold.convert(source, tmp_path / "out", quant=quant)
    report = refold.convert(source, tmp_path / "out", quant=quant, accept="experts", verify=True)
    assert report.bits_per_weight < 10


@pytest.mark.parametrize("form", ["split", "fused"])
@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe_text"])
def test_quant_base_follows_the_form_of_the_bases_experts(tmp_path, name, form):
    source, release = tiny.save(name, tmp_path / "in"), tmp_path / "release"
    accepted = ["short_blocks", "fused_experts"]
    refold.convert(source, release, quant="fp8", experts=form, accept=accepted)
    refold.convert(source, tmp_path / "out", quant="base", base=release)
    models.assert_same_bits(models.tensors(tmp_path / "out"), models.tensors(release))


@pytest.mark.slow
def test_what_llm_compressor_saves_is_the_model_that_it_was_given(tmp_path):
    source = tiny.save("granitemoe", tmp_path / "in", intermediate_size=128)
    made.run_export("export_with_llm_compressor.py", source, tmp_path / "release")
    assert any(".experts.11.up_proj." in name for name in models.tensors(tmp_path / "release"))
    refold.convert(tmp_path / "release", tmp_path / "decoded", dtype="f32")
    decoded, original = (tiny.load("granitemoe", f) for f in (tmp_path / "decoded", source))
    torch.testing.assert_close(decoded.state_dict(), original.state_dict(), atol=0.003, rtol=0)
