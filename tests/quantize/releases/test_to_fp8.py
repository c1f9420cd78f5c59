"""`--quant fp8`, against transformers' own quantizer and loader."""

import numpy as np
import pytest

import refold
from tests.quantize.releases import quantizers as made
from tests.quantize.releases.quantizers import PREFIX, random, save_module, torch
from tests.support import models

BLOCK = (128, 128)
WHOLE_BLOCKS = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "num_hidden_layers": 1,
}
UNEVEN = {"quant": "fp8", "accept": "short_blocks"}
MOE = WHOLE_BLOCKS | {"moe_intermediate_size": 128}


def quantized_by_transformers(state, names):
    expected = dict(state)
    for name in names:
        parts, _ = made.fp8(state[name], BLOCK)
        expected |= {name: parts["weight"], f"{name}_scale_inv": parts["weight_scale_inv"]}
    return expected


def test_the_bytes_are_those_of_transformers(tmp_path):
    """With short blocks at the edges, a block of zeros, and every tie between two codes."""
    weight = random(576, 300) * random(576, 1, seed=1) ** 5
    weight[128:256, :128] = 0
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = torch.cat([(levels[1:] + levels[:-1]) / 2, levels[-2:]])
    weight[:128, :128] = torch.stack([ties, -ties] * 64)
    state = {f"{PREFIX}weight": weight, "net.0.experts.down_proj": random(11, 200, 130)}
    folder = models.save(tmp_path / "in", state, made.UNKNOWN)
    accepted = ["short_blocks", "fused_experts"]
    report = refold.convert(folder, tmp_path / "out", quant="FP8", verify=True, accept=accepted)
    expected = quantized_by_transformers(state, state)
    models.assert_same_bits(models.tensors(tmp_path / "out"), expected)
    assert sorted(report.accepted) == sorted(accepted)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", WHOLE_BLOCKS | {"tie_word_embeddings": True}),
        ("qwen3_moe", MOE),
        ("mixtral", WHOLE_BLOCKS),
    ],
)
def test_transformers_loads_it(tmp_path, tiny, family, sizes):
    source = tiny(family, **sizes)
    report = refold.convert(source, tmp_path / "fp8", quant="fp8")
    assert not any("transformers" in line or "vLLM" in line for line in report.warnings)
    refold.convert(tmp_path / "fp8", tmp_path / "decoded", dtype="f32")
    theirs, ours = (models.load(tmp_path / name).state_dict() for name in ("fp8", "decoded"))
    torch.testing.assert_close(in_bf16(ours), in_bf16(theirs), atol=0, rtol=0)
    assert refold.diff(source, tmp_path / "fp8").verdict == "close"


@pytest.mark.parametrize(
    ("quant", "settings", "block"), [("fp8", {"scale_fmt": "ue8m0"}, BLOCK), ("mxfp8", {}, (1, 32))]
)
def test_scales_that_are_powers_of_two_are_transformers(tmp_path, quant, settings, block):
    source = models.save_tiny(tmp_path / "in", "qwen3_moe", **MOE)
    state, name = models.tensors(source), "model.layers.0.self_attn.o_proj.weight"
    state[name] *= (random(256, 1) ** 5).bfloat16()
    state[name][3, 32:64] = 0
    models.save(source, state)
    refold.convert(source, tmp_path / "out", quant=quant, set=settings, verify=True)
    stored = models.tensors(tmp_path / "out")
    for name in (name for name in state if "_proj" in name):
        parts, _ = made.fp8(state[name], block, scale_fmt="ue8m0")
        scales = parts["weight_scale_inv"]
        scales = scales.view(torch.uint8) if quant == "mxfp8" else scales.float()
        assert torch.equal(stored[f"{name}_scale_inv"], scales)
        assert models.bytes_of(stored[name]) == models.bytes_of(parts["weight"])
    refold.convert(tmp_path / "out", tmp_path / "decoded", dtype="f32")
    theirs, ours = (models.load(tmp_path / name).state_dict() for name in ("out", "decoded"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    refold.convert(source, tmp_path / "like", quant="base", base=tmp_path / "out")
    models.assert_same_bits(models.tensors(tmp_path / "like"), stored)


@pytest.mark.parametrize("quant", ["fp8", "mxfp8"])
def test_compressed_tensors_decodes_its_form_as_refold_does(tmp_path, tiny, quant):
    source, settings = tiny("llama", **WHOLE_BLOCKS), {"quant_method": "compressed-tensors"}
    report = refold.convert(source, tmp_path / "out", quant=quant, set=settings)
    assert not any("cannot load" in warning for warning in report.warnings)
    model = made.transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    models.logits(model)  # the library decompresses on the first pass
    refold.convert(tmp_path / "out", tmp_path / "decoded", dtype="bf16")
    for name, weight in models.tensors(tmp_path / "decoded").items():
        torch.testing.assert_close(model.state_dict()[name].bfloat16(), weight)


def test_experts_are_fused_and_copied_without_decoding(tmp_path, tiny):
    source, split, fused = tiny("qwen3_moe", **MOE), tmp_path / "split", tmp_path / "fused"
    refold.convert(source, split, quant="fp8")
    options = {"experts": "fused", "accept": "fused_experts"}
    assert refold.convert(split, fused, quant="fp8", **options).lossy == []
    refold.convert(source, tmp_path / "plain", experts="fused")
    plain = models.tensors(tmp_path / "plain")
    expected = quantized_by_transformers(plain, [name for name in plain if "_proj" in name])
    models.assert_same_bits(models.tensors(fused), expected)
    refold.convert(fused, tmp_path / "copy")
    models.assert_same_bits(models.tensors(tmp_path / "copy"), expected)


def in_bf16(state):
    return {name: tensor.bfloat16() for name, tensor in state.items()}


@pytest.mark.parametrize("family", ["qwen3_moe", "phi", "phi3", "mixtral", "gemma2"])
def test_the_config_tells_a_gpu_loader_which_modules_are_fp8(tmp_path, tiny, family):
    refold.convert(tiny(family), tmp_path / "out", **UNEVEN)
    scheme = models.config_of(tmp_path / "out")["quantization_config"]
    config = made.transformers.FineGrainedFP8Config.from_dict(scheme)
    converts = made.transformers.quantizers.quantizers_utils.should_convert_module
    for name, tensor in models.tensors(tmp_path / "out").items():
        if name.endswith(".weight") and tensor.ndim == 2:
            is_fp8 = tensor.dtype == torch.float8_e4m3fn
            assert converts(name.removesuffix(".weight"), config.modules_to_not_convert) == is_fp8
            assert is_fp8 != name.endswith(("embed_tokens.weight", "head.weight", ".gate.weight"))


def test_blocks_that_are_fp8_already_are_not_requantized(tmp_path):
    parts = {"weight": random(200, 130).to(torch.float8_e4m3fn), "weight_scale_inv": random(2, 2)}
    folder = save_module(tmp_path / "in", parts, made.fp8_scheme(BLOCK))
    assert refold.convert(folder, tmp_path / "out", **UNEVEN).lossy == []
    models.assert_same_bits(models.tensors(tmp_path / "out"), models.tensors(folder))


def test_another_scheme_is_requantized(tmp_path):
    parts, weight = made.gptq(random(160, 256))
    folder = save_module(tmp_path / "in", parts, made.gptq_scheme())
    refold.convert(folder, tmp_path / "out", **UNEVEN)
    state = {f"{PREFIX}weight": weight}
    expected = quantized_by_transformers(state, state)
    models.assert_same_bits(models.tensors(tmp_path / "out"), expected)
    assert models.config_of(tmp_path / "out")["quantization_config"]["quant_method"] == "fp8"


def test_a_precision_map_may_leave_more_modules_out(tmp_path, tiny):
    (tmp_path / "map.yaml").write_text("{version: 1, rules: [{role: down, type: f16}]}")
    refold.convert(tiny("llama"), tmp_path / "out", precision=tmp_path / "map.yaml", **UNEVEN)
    stored, down = models.tensors(tmp_path / "out"), "model.layers.1.mlp.down_proj"
    assert stored[f"{down}.weight"].dtype == torch.float16
    assert f"{down}.weight_scale_inv" not in stored
    scheme = models.config_of(tmp_path / "out")["quantization_config"]
    assert down in scheme["modules_to_not_convert"]


def test_tiny_and_huge_blocks_stay_finite(tmp_path):
    weight = torch.cat([torch.full((128, 8), value) for value in (1e-42, 3e38)])
    refold.convert(
        save_module(tmp_path / "in", {"weight": weight}, None), tmp_path / "out", quant="fp8"
    )
    [actual] = refold.open(tmp_path / "out", dtype="f32").values()
    np.testing.assert_allclose(actual, weight.numpy(), rtol=1e-5, atol=1e-36)


def test_what_has_no_fp8_form_is_refused(tmp_path, tiny):
    stale = {"weight": random(8, 8), "weight_scale_inv": random(1, 1)}
    sources = {
        "GPT-OSS": tiny("gpt_oss"),
        "Conv1D": tiny("gpt2", num_hidden_layers=1),
        "no tensor has": save_module(tmp_path / "a", {"table": random(8, 8)}, None),
        "already": save_module(tmp_path / "c", stale, None),
        "NaN": save_module(tmp_path / "b", {"weight": random(8, 8) / 0}, None),
    }
    for message, source in sources.items():
        with pytest.raises(refold.RefoldError, match=message):
            refold.convert(source, tmp_path / "out", quant="fp8")


def test_rows_that_vllm_would_join_inside_a_block(tmp_path, tiny):
    source = tiny("llama", **WHOLE_BLOCKS | {"num_key_value_heads": 2})
    warnings = refold.convert(source, tmp_path / "out", quant="fp8").warnings
    [warning] = [line for line in warnings if "vLLM" in line]
    assert "cannot load" in warning and "self_attn.k_proj.weight" in warning


@pytest.mark.parametrize("role", ["k", "up"])
def test_a_part_of_what_vllm_joins_cannot_be_spared(tmp_path, tiny, role):
    rules = tmp_path / "map.yaml"
    rules.write_text(f"{{version: 1, rules: [{{role: {role}, type: bf16}}]}}")
    with pytest.raises(refold.RefoldError, match=f"{role}_proj.weight would be left.*vLLM"):
        refold.convert(tiny("llama"), tmp_path / "out", quant="fp8", precision=rules)
