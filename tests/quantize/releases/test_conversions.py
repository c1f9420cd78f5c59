"""Whole models: decoding, resharding, and a config that always agrees with the tensors."""

import json

import pytest

import refold
from tests.quantize.releases import quantizers as made
from tests.quantize.releases.quantizers import torch
from tests.support import models, oracles

O_PROJ = "model.layers.0.self_attn.o_proj"


def with_zero_bias(weight):
    parts, expected = made.gptq(weight, reordered=True)
    return parts | {"bias": torch.zeros(len(weight), dtype=torch.float16)}, expected


def with_input_scale(weight):
    parts, expected = made.fp8(weight)
    return parts | {"input_scale": torch.ones(())}, expected


@pytest.fixture(scope="module")
def releases(tiny, tmp_path_factory):
    """name: (the original, its release, the weights that the release's library reads)."""
    recipes = {
        "fp8": (tiny("qwen3_moe"), with_input_scale, made.fp8_scheme(activation_scheme="static")),
        "gptq": (tiny("llama"), with_zero_bias, made.gptq_scheme(desc_act=True)),
        "fused gptq": (tiny("phi3"), made.gptq, made.gptq_scheme()),
    }
    return {
        name: (source, *made.save_quantized(tmp_path_factory.mktemp("in"), source, *recipe))
        for name, (source, *recipe) in recipes.items()
    }


@pytest.fixture(params=["fp8", "gptq", "fused gptq"])
def release(request, releases):
    return releases[request.param]


def in_bf16(state):
    return {name: tensor.bfloat16() for name, tensor in state.items()}


def copy_of(folder, into, **changes):
    return models.save(into, models.tensors(folder) | changes, models.config_of(folder))


def config_without_flat_rope(folder):
    """A config that is rewritten gains transformers 4's keys beside `rope_parameters`."""
    flat = ("rope_theta", "partial_rotary_factor")
    return {key: value for key, value in models.config_of(folder).items() if key not in flat}


def test_decoding_leaves_no_scales_and_no_scheme(tmp_path, release):
    original, folder, expected = release
    report = refold.convert(folder, tmp_path / "out", dtype="bf16", verify=True)
    models.assert_same_bits(models.tensors(tmp_path / "out"), in_bf16(expected))
    assert config_without_flat_rope(tmp_path / "out") == models.config_of(original)
    assert report.parameters == sum(tensor.numel() for tensor in expected.values())
    assert any("Decoded" in line for line in report.lossy)


def test_resharding_keeps_every_byte_and_scales_may_lie_elsewhere(tmp_path, release):
    _, folder, expected = release
    report = refold.convert(folder, tmp_path / "shards", max_shard_size="4KB", verify=True)
    models.assert_same_bits(models.tensors(tmp_path / "shards"), models.tensors(folder))
    assert models.config_of(tmp_path / "shards") == models.config_of(folder)
    assert (report.lossy, report.verified) == ([], "identical")
    places = models.config_of(tmp_path / "shards", "model.safetensors.index.json")["weight_map"]
    assert len({file for name, file in places.items() if name.startswith(O_PROJ)}) > 1
    refold.convert(tmp_path / "shards", tmp_path / "out", dtype="bf16")
    models.assert_same_bits(models.tensors(tmp_path / "out"), in_bf16(expected))


@pytest.mark.parametrize("family", ["cohere", "gemma2", "phi", "mixtral"])
def test_no_table_disturbs_a_copy(tmp_path, tiny, family):
    folder, _ = made.save_quantized(tmp_path / "in", tiny(family), made.fp8, made.fp8_scheme())
    refold.convert(folder, tmp_path / "out")
    models.assert_same_bits(models.tensors(tmp_path / "out"), models.tensors(folder))


def test_a_multimodal_release(tmp_path, releases):
    _, folder, expected = releases["gptq"]
    state = {f"language_model.{name}": t for name, t in models.tensors(folder).items()}
    state["vision_tower.fc.weight"] = made.random(8, 12).bfloat16()
    text = models.config_of(folder)
    scheme = text.pop("quantization_config")
    config = {"model_type": "llava", "text_config": text, "quantization_config": scheme}
    whole = models.save(tmp_path / "in", state, config)
    refold.convert(whole, tmp_path / "copy")
    models.assert_same_bits(models.tensors(tmp_path / "copy"), state)
    assert models.config_of(tmp_path / "copy") == config
    refold.convert(whole, tmp_path / "text", text_only=True)
    models.assert_same_bits(models.tensors(tmp_path / "text"), in_bf16(expected))
    assert "quantization_config" not in models.config_of(tmp_path / "text")


def test_diff_allows_for_the_scheme_and_no_more(tmp_path, release):
    original, folder, _ = release
    assert refold.diff(original, folder).verdict == "close"
    name = f"{O_PROJ}.weight"
    wrong = copy_of(original, tmp_path, **{name: models.tensors(original)[name].flip(0)})
    assert refold.diff(wrong, folder).verdict == "different"


def test_a_release_goes_to_another_layout_and_back(tmp_path, releases):
    original, folder, expected = releases["gptq"]
    refold.convert(folder, tmp_path / "meta", to="meta", tp=2)
    refold.convert(tmp_path / "meta", tmp_path / "out", base=original)
    models.assert_same_bits(models.tensors(tmp_path / "out"), in_bf16(expected))


def test_a_dialect_may_be_quantized(tmp_path, tiny):
    refold.convert(tiny("llama"), tmp_path / "yi", to="yi")
    scheme = made.gptq_scheme(desc_act=True)
    folder, _ = made.save_quantized(tmp_path / "in", tmp_path / "yi", with_zero_bias, scheme)
    _, expected = made.save_quantized(tmp_path / "stock", tiny("llama"), with_zero_bias, scheme)
    refold.convert(folder, tmp_path / "out")
    models.assert_same_bits(models.tensors(tmp_path / "out"), in_bf16(expected))
    assert "quantization_config" not in models.config_of(tmp_path / "out")
    refold.convert(folder, tmp_path / "copy", from_="hf")
    models.assert_same_bits(models.tensors(tmp_path / "copy"), models.tensors(folder))


def test_fusing_experts_decodes_the_whole_release(tmp_path, releases):
    original, folder, expected = releases["fp8"]
    report = refold.convert(folder, tmp_path / "out", experts="fused")
    reference = models.save(tmp_path / "decoded", in_bf16(expected), models.config_of(original))
    assert config_without_flat_rope(tmp_path / "out") == models.config_of(original)
    assert torch.equal(models.logits(tmp_path / "out"), models.logits(reference))
    assert any("whole release was decoded" in line for line in report.warnings)


def adapter(folder, source, target):
    peft = oracles.module("peft")
    config = peft.LoraConfig(r=2, target_modules=[target], init_lora_weights=False)
    torch.manual_seed(0)
    model = peft.get_peft_model(models.load(source), config)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.merge_and_unload().state_dict()


def test_merging_into_a_quantized_weight_decodes_the_whole_release(tmp_path, releases):
    original, folder, expected = releases["gptq"]
    decoded = models.save(tmp_path / "decoded", expected, models.config_of(original))
    merged = adapter(tmp_path / "lora", decoded, "v_proj")
    refold.convert(folder, tmp_path / "out", lora=tmp_path / "lora")
    torch.testing.assert_close(models.tensors(tmp_path / "out"), in_bf16(merged))
    assert config_without_flat_rope(tmp_path / "out") == models.config_of(original)


def test_merging_into_a_plain_weight_keeps_the_release(tmp_path, releases):
    original, folder, _ = releases["gptq"]
    head = adapter(tmp_path / "lora", original, "lm_head")["lm_head.weight"].bfloat16()
    refold.convert(folder, tmp_path / "out", lora=tmp_path / "lora")
    actual, stored = models.tensors(tmp_path / "out"), models.tensors(folder)
    torch.testing.assert_close(actual["lm_head.weight"], head)
    models.assert_same_bits(actual, stored | {"lm_head.weight": actual["lm_head.weight"]})
    assert models.config_of(tmp_path / "out") == models.config_of(folder)


def test_a_settings_file_goes_with_a_copy_and_not_with_decoded_weights(tmp_path, tiny):
    folder, _ = made.save_quantized(
        tmp_path / "in", tiny("llama", dtype="float16"), made.gptq, None
    )
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit.safetensors")
    settings = {"bits": 4, "group_size": 32, "model_file_base_name": "gptq_model-4bit"}
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    refold.convert(folder, tmp_path / "copy")
    copied = models.config_of(tmp_path / "copy", "quantize_config.json")
    assert copied == settings | {"model_file_base_name": "model"}
    assert models.config_of(tmp_path / "copy") == models.config_of(folder)
    refold.convert(folder, tmp_path / "out", dtype="bf16")
    assert not (tmp_path / "out" / "quantize_config.json").exists()
    assert models.config_of(tmp_path / "out")["dtype"] == "bfloat16"


def test_a_scheme_inside_the_text_config_of_an_unknown_model(tmp_path):
    parts, expected = made.fp8(made.random(64, 96))
    config = {"model_type": "outer", "text_config": {"quantization_config": made.fp8_scheme()}}
    folder = models.save(tmp_path / "in", {f"a.{k}": v for k, v in parts.items()}, config)
    refold.convert(folder, tmp_path / "copy")
    assert models.config_of(tmp_path / "copy") == config
    refold.convert(folder, tmp_path / "out", dtype="f32")
    models.assert_same_bits(models.tensors(tmp_path / "out"), {"a.weight": expected})
    assert models.config_of(tmp_path / "out")["text_config"] == {}


def test_only_biases_of_zeros_are_dropped(tmp_path, releases):
    folder = copy_of(releases["gptq"][1], tmp_path / "in", **{f"{O_PROJ}.bias": torch.ones(96)})
    with pytest.raises(refold.RefoldError, match=rf"{O_PROJ}\.bias is not all zeros"):
        refold.convert(folder, tmp_path / "out", dtype="bf16")


def test_biases_that_the_model_has_are_kept(tmp_path, tiny):
    folder, expected = made.save_quantized(
        tmp_path / "in", tiny("qwen2"), made.gptq, made.gptq_scheme()
    )
    copy_of(folder, tmp_path / "padded", **{f"{O_PROJ}.bias": torch.zeros(96)})
    refold.convert(tmp_path / "padded", tmp_path / "out", dtype="bf16")
    models.assert_same_bits(models.tensors(tmp_path / "out"), in_bf16(expected))
