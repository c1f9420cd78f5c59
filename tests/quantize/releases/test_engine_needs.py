"""What engines need of a quantized folder. tests/vllm_judge has vLLM itself confirm these."""

import re
from dataclasses import replace

import pytest

import refold
from tests.families import tiny
from tests.quantize.releases.quantizers import torch, transformers
from tests.quantize.releases.test_to_compressed import load
from tests.support import models

WHOLE = {"head_dim": 64, "moe_intermediate_size": 128, "num_hidden_layers": 1}


def quantized_modules(source, quant, **options):
    names = refold.open(source, quant=quant, **options)
    return {name.rpartition(".")[0] for name in names if "weight_scale" in name}


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("bert", ("self.query", "self.key", "self.value")),
        ("nomic_bert", ("fc11", "fc12")),
        ("deepseek_v4", ("attn.wq_a", "attn.wkv")),
        ("qwen3_5_text", ("in_proj_qkv", "in_proj_z")),
    ],
)
def test_what_vllm_joins_has_one_global_scale(tmp_path, name, modules):
    source = tiny.save(name, tmp_path / "in")
    stored = refold.open(source, quant="nvfp4", accept="nvfp4_experts")
    ends = tuple(f"{module}.weight_global_scale" for module in modules)
    scales = [float(t[0]) for key, t in stored.items() if ".0." in key and key.endswith(ends)]
    assert len(scales) == len(modules)
    assert len(set(scales)) == 1


@pytest.mark.parametrize(
    ("name", "in_floats", "packed"),
    [
        ("kimi_linear", r"\.0\.self_attn\.([qkvb]|f_a)_proj", ".0.self_attn.o_proj"),
        ("deepseek_v32", r"indexer\.wk", "indexer.wq_b"),
        ("laguna", r"g_proj", "q_proj"),
        ("jamba", r"mamba\.", "q_proj"),
    ],
)
def test_what_engines_take_only_in_floats_is_spared(tmp_path, name, in_floats, packed):
    source = tiny.save(name, tmp_path / "in")
    modules = quantized_modules(source, "int8", set={"group_size": -1})
    assert any(re.search(in_floats, key) for key in models.tensors(source))
    assert [module for module in modules if re.search(in_floats, module)] == []
    assert any(module.endswith(packed) for module in modules)


def test_the_indexers_key_is_in_block_fp8_as_in_the_release(tmp_path):
    source = tiny.save("deepseek_v32", tmp_path / "in")
    modules = quantized_modules(source, "fp8", accept="short_blocks")
    assert "model.layers.0.self_attn.indexer.wk" in modules


def test_fp8_experts_get_dynamic_activations(tmp_path):
    source = tiny.save("qwen3_moe", tmp_path / "in", **WHOLE)
    for accept, dynamic in (((), True), ("activation_scheme", False)):
        config = refold.open(source, quant="fp8-channel", accept=accept).config
        [group] = config["quantization_config"]["config_groups"].values()
        assert bool(group["input_activations"]) == dynamic


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"quant": "nvfp4"}, "nvfp4_experts"),
        ({"quant": "fp8", "experts": "fused"}, "fused_experts"),
    ],
)
def test_experts_that_transformers_misreads_are_refused(tmp_path, options, name):
    source = tiny.save("qwen3_moe", tmp_path / "in", **WHOLE)
    with pytest.raises(refold.RefoldError, match=f"--accept {name}"):
        refold.convert(source, tmp_path / "out", **options)
    refold.convert(source, tmp_path / "out", accept=name, **options)
    misread = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert not tiny.error(models.logits(misread).float(), models.logits(source)) < 0.5


@pytest.mark.parametrize("quant", ["fp8", "int4"])
def test_spared_experts_are_named_as_engines_hold_them(tmp_path, quant):
    (rules := tmp_path / "map.yaml").write_text(
        "{version: 1, rules: [{group: experts, type: keep}]}"
    )
    source = tiny.save("granitemoe", tmp_path / "in", num_key_value_heads=4)
    refold.convert(source, tmp_path / "out", quant=quant, precision=rules)
    scheme = models.config_of(tmp_path / "out")["quantization_config"]
    experts = "model.layers.1.block_sparse_moe.experts"
    if quant == "fp8":
        assert experts in scheme["modules_to_not_convert"]
    else:
        assert any(re.match(entry[3:], f"{experts}.0.w1") for entry in scheme["ignore"])
    assert tiny.error(models.logits(load(tmp_path / "out")).float(), models.logits(source)) < 0.5


def test_some_of_a_layers_experts_cannot_be_spared(tmp_path):
    rules = tmp_path / "map.yaml"
    rules.write_text("{version: 1, rules: [{role: expert_down, type: keep}]}")
    with pytest.raises(refold.RefoldError, match="--accept mixed_experts"):
        refold.open(tiny.save("qwen3_moe", tmp_path / "in", **WHOLE), quant="int4", precision=rules)


def test_a_few_matrices_with_short_blocks_stay_in_floats(tmp_path):
    sizes = WHOLE | {"num_hidden_layers": 2, "mlp_only_layers": [0], "intermediate_size": 192}
    source = tiny.save("qwen3_moe", tmp_path / "in", **sizes)
    report = refold.convert(source, tmp_path / "out", quant="fp8")
    assert report.warnings == []
    stored = models.tensors(tmp_path / "out")
    assert stored["model.layers.0.mlp.up_proj.weight"].dtype == torch.bfloat16
    assert stored["model.layers.0.self_attn.q_proj.weight"].dtype == torch.float8_e4m3fn
    assert tiny.error(models.logits(tmp_path / "out"), models.logits(source)) < 0.2


@pytest.mark.parametrize(
    ("sizes", "says"),
    [
        ({"hidden_size": 192}, "transformers' decoder for the CPU would apply the wrong scales"),
        ({"intermediate_size": 96}, "vLLM would apply the wrong scales"),
        ({"intermediate_size": 320}, "vLLM cannot load(.|\n)*CPU cannot load"),
    ],
)
def test_short_blocks_are_refused_where_misread_or_where_no_engine_runs(tmp_path, sizes, says):
    source = tiny.save("llama", tmp_path / "in", head_dim=64, **sizes)
    with pytest.raises(refold.RefoldError, match=f"{says}.*fp8-channel"):
        refold.convert(source, tmp_path / "out", quant="fp8")


def test_mistral_3_gets_block_fp8_under_names_that_vllm_keeps(tmp_path):
    setup = replace(tiny.listed("WRAPPED")["mistral3"], text_changes={"head_dim": 64})
    source = setup.save(tmp_path / "in")
    assert refold.convert(source, tmp_path / "out", quant="fp8", verify=True).warnings == []
    assert not any("scale_inv" in name for name in models.tensors(tmp_path / "out"))
    loader = transformers.AutoModelForImageTextToText
    actual, expected = (models.logits(load(f, loader)).float() for f in (tmp_path / "out", source))
    assert 0 < tiny.error(actual, expected) < 0.3


def test_deepseek_v4_says_that_its_experts_are_no_longer_fp4(tmp_path):
    source = tiny.save("deepseek_v4", tmp_path / "in")
    refold.convert(source, tmp_path / "out", quant="fp8", accept="short_blocks")
    assert models.config_of(tmp_path / "out")["expert_dtype"] == "fp8"


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("deepseek_v4", "fp8-channel"),  # it renames its compressors
        ("nomic_bert", "fp8-channel"),  # it cuts one matrix into q, k and v
        ("nomic_bert", "fp8"),
        ("llama4_text", "nvfp4"),  # it gives each expert a module
    ],
)
def test_transformers_finds_every_tensor_of_a_model_that_it_rearranges(tmp_path, name, quant):
    source = tiny.save(name, tmp_path / "in")
    refold.convert(source, tmp_path / "out", quant=quant)
    actual = models.logits(load(tmp_path / "out", tiny.class_of(name))).float()
    assert tiny.error(actual, models.logits(tiny.load(name, source))) < 0.5


def test_transformers_keeps_a_renamed_projector_in_floats(tmp_path):
    source = tiny.listed("WRAPPED")["paddleocr_vl"].save(tmp_path / "in")
    refold.convert(source, tmp_path / "out", quant="fp8-channel")
    model = load(tmp_path / "out", transformers.AutoModelForImageTextToText)
    assert model.model.projector.linear_1.weight.dtype == torch.bfloat16


def test_a_mamba_in_a_type_that_no_engine_loads_is_refused(tmp_path):
    with pytest.raises(refold.RefoldError, match="--accept mamba"):
        refold.open(tiny.save("mamba", tmp_path / "in"), quant="int4")
