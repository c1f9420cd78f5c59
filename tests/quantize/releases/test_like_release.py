"""`--quant base`: a fine-tune in the scheme of a release that its own library made."""

import pytest

import refold
from tests.quantize.releases import quantizers as made
from tests.quantize.releases.quantizers import torch
from tests.quantize.releases.test_to_compressed import SIZES, load, quantization
from tests.support import models
from tests.support.adapters import train


def groups(**presets):
    return {
        name: quantization.preset_name_to_scheme(name, targets) for name, targets in presets.items()
    }


SCHEMES = {
    "only the MLP": {"W4A16": ["re:.*mlp.*proj"]},
    "mixed": {"FP8_BLOCK": ["re:.*self_attn.*proj"], "NVFP4": ["re:.*mlp.*proj"]},
    "int8 with activations": {"W8A8": ["Linear"]},
    "one scale a matrix": {"FP8": ["re:.*(o|down)_proj"]},
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_fine_tune_is_quantized_as_the_library_would(tmp_path, tiny, scheme):
    for seed, name in enumerate(("release", "theirs")):
        model = models.make_tiny("llama", seed=seed, **SIZES)
        made.compress(model, tmp_path / name, groups(**SCHEMES[scheme]))
    tuned = tiny("llama", seed=1, **SIZES)
    refold.convert(tuned, tmp_path / "ours", quant="base", base=tmp_path / "release", verify=True)
    models.assert_same_bits(*(models.tensors(tmp_path / name) for name in ("ours", "theirs")))
    ours, release = (models.config_of(tmp_path / name) for name in ("ours", "release"))
    assert ours["quantization_config"] == release["quantization_config"]


@pytest.mark.parametrize("settings", [{}, {"scale_fmt": "ue8m0"}])
def test_block_fp8_with_the_modules_that_the_release_left_out(tmp_path, tiny, settings):
    def release(seed, folder):
        source = tiny("llama", seed=seed, **SIZES)
        state = models.tensors(source)
        for name in [name for name in state if "_proj" in name and "o_proj" not in name]:
            parts, _ = made.fp8(state[name], (128, 128), **settings)
            scales = parts["weight_scale_inv"].float()
            state |= {name: parts["weight"], f"{name}_scale_inv": scales}
        scheme = made.fp8_scheme((128, 128), ignored_layers=["o_proj"], **settings)
        return models.save(
            folder, state, models.config_of(source) | {"quantization_config": scheme}
        )

    base = release(0, tmp_path / "release")
    refold.convert(tiny("llama", seed=1, **SIZES), tmp_path / "ours", quant="base", base=base)
    expected = release(1, tmp_path / "theirs")
    models.assert_same_bits(models.tensors(tmp_path / "ours"), models.tensors(expected))


@pytest.mark.parametrize("quant", ["int4", "nvfp4", "fp8"])
def test_a_merge_into_a_release_requantizes_only_what_it_changes(tmp_path, tiny, quant):
    source, release = tiny("llama", **SIZES), tmp_path / "release"
    refold.convert(source, release, quant=quant)
    train(source, tmp_path / "peft", target_modules=["k_proj"])
    options = {"quant": "base", "verify": True, "accept": "update"}
    refold.convert(release, tmp_path / "out", lora=tmp_path / "peft", **options)
    before, after = models.tensors(release), models.tensors(tmp_path / "out")
    assert before.keys() == after.keys()
    changed = {n for n in before if models.bytes_of(before[n]) != models.bytes_of(after[n])}
    modules = {name.split(".")[4] for name in changed}
    assert "k_proj" in modules
    assert modules <= ({"q_proj", "k_proj", "v_proj"} if quant == "nvfp4" else {"k_proj"})
    if quant == "nvfp4":
        shared = (after[f"model.layers.0.self_attn.{x}_proj.weight_global_scale"] for x in "qkv")
        assert len({float(scale) for scale in shared}) == 1


def test_the_activation_scales_of_a_smoothed_release_are_refused(tmp_path, tiny):
    model = models.make_tiny("llama", **SIZES)
    layer = model.model.layers[0]
    smoothing = made.random(256).exp().bfloat16()
    layer.post_attention_layernorm.weight.data /= smoothing
    for projection in (layer.mlp.gate_proj, layer.mlp.up_proj):
        projection.weight.data *= smoothing
    made.compress(model, tmp_path / "release", groups(FP8=["Linear"]))
    source = tiny("llama", **SIZES)
    with pytest.raises(refold.RefoldError, match="--accept activation_scales"):
        refold.convert(source, tmp_path / "out", quant="base", base=tmp_path / "release")


def test_gpt_oss_goes_back_to_mxfp4(tmp_path, tiny):
    refold.convert(tiny("gpt_oss"), tmp_path / "release", quant="mxfp4")
    refold.convert(tiny("gpt_oss"), tmp_path / "out", quant="base", base=tmp_path / "release")
    models.assert_same_bits(*(models.tensors(tmp_path / name) for name in ("out", "release")))


def test_a_head_that_the_release_lacks_is_listed_as_left_out(tmp_path, tiny):
    source = tiny("olmo2", **SIZES)
    refold.convert(source, tmp_path / "release", quant="int8")
    loader = made.transformers.AutoModelForSequenceClassification
    loader.from_pretrained(source).save_pretrained(tmp_path / "tuned")
    refold.convert(tmp_path / "tuned", tmp_path / "out", quant="base", base=tmp_path / "release")
    assert load(tmp_path / "out", loader).score.weight.dtype == torch.bfloat16


def test_what_cannot_be_imitated_is_refused(tmp_path, tiny):
    source = tiny("llama", **SIZES)
    made.save_quantized(tmp_path / "gptq", source, made.gptq, made.gptq_scheme())
    asymmetric = groups(W4A16_ASYM=["Linear"])
    made.compress(models.make_tiny("llama", **SIZES), tmp_path / "asymmetric", asymmetric)
    refold.convert(source, tmp_path / "config", quant="fp8")
    (tmp_path / "config" / "model.safetensors").unlink()
    refold.convert(tiny("phi3", **SIZES), tmp_path / "other", quant="fp8")
    for base, says in {
        source: "neither --base nor the source",
        tmp_path / "gptq": "GPTQ4 that refold cannot write",
        tmp_path / "asymmetric": "weight_zero_point",
        tmp_path / "config": "has no weights",
        tmp_path / "other": "release has no model.layers.0",
    }.items():
        with pytest.raises(refold.RefoldError, match=says):
            refold.convert(source, tmp_path / "out", quant="base", base=base)
