"""vLLM loads each quantized type, and then computes what refold's decoding of it does."""

from dataclasses import replace

import pytest

import refold
from refold.catalog import all_families
from tests.families import tiny
from tests.quantize.releases.whole_blocks import loading_report, save_in_whole_blocks
from tests.support import models
from tests.vllm_judge import families
from tests.vllm_judge.engine import VllmError

pytestmark = pytest.mark.slow
BOUND = 0.005  # vLLM rounds the constants of Apertus to BF16
# These differences are transformers', and vLLM is the judge here.
OF_TRANSFORMERS = ["experts", "fused_experts", "nvfp4_experts", "scales", "mamba"]
COMPRESSED = {"quant_method": "compressed-tensors"}
TYPES = [
    *((quant, {}) for quant in ("fp8", "fp8-channel", "int4", "int8", "nvfp4")),
    ("fp8", {"scale_fmt": "ue8m0"}),
    ("fp8", COMPRESSED),
    ("mxfp8", COMPRESSED),
    ("int4", {"group_size": 32}),
]
NO_SUCH_FORM = ("gpt2", "gpt_oss")
JUDGED = sorted({*all_families()} - {*families.NOT_RUN, *NO_SUCH_FORM})


def assert_transformers_does_not_misread(quantized, decoded):
    """It may fail to load the folder. If it loads it, it has used every tensor and lacks none."""
    expected = loading_report(decoded)
    try:
        report = loading_report(quantized)
    except (AttributeError, RuntimeError, ValueError):
        return
    assert report == expected


def assert_runs(vllm, name, source, **options):
    quantized, decoded = source.with_name("quantized"), source.with_name("decoded")
    report = refold.convert(source, quantized, accept=OF_TRANSFORMERS, **options)
    refold.convert(quantized, decoded, dtype="f32")
    if not report.accepted:
        assert_transformers_does_not_misread(quantized, decoded)
    engine = families.options_for(name)
    if any("vLLM cannot load" in warning for warning in report.warnings):
        with pytest.raises(VllmError):
            vllm.run(quantized, **engine)
        return report
    actual = vllm.run(quantized, **engine)
    if name in families.AS_THE_SOURCE:
        assert tiny.error(actual, vllm.run(decoded, **engine)) < BOUND
    elif name not in families.ONLY_LOADS:
        assert tiny.error(actual, families.in_transformers(name, decoded)) < BOUND
    return report


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(("quant", "settings"), TYPES)
def test_each_type(vllm, tmp_path, name, quant, settings):
    source = save_in_whole_blocks(name, tmp_path)
    report = assert_runs(vllm, name, source, quant=quant, set=settings)
    assert not any("vLLM cannot" in warning for warning in report.warnings)


@pytest.mark.parametrize("quant", ["fp8", "fp8-channel", "int4", "nvfp4"])
@pytest.mark.parametrize("name", JUDGED)
def test_each_family(vllm, tmp_path, name, quant):
    settings = {"group_size": 32} if quant == "int4" else {}
    assert_runs(vllm, name, save_in_whole_blocks(name, tmp_path), quant=quant, set=settings)


@pytest.mark.parametrize("name", ["bloom", "deepseek_v4"])
def test_int8_stops_vllm_where_int4_does(vllm, tmp_path, name):
    source = save_in_whole_blocks(name, tmp_path)
    assert assert_runs(vllm, name, source, quant="int8", set={"group_size": 32}).caveats


@pytest.mark.parametrize("quant", ["fp8", "int4"])
@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "qwen3_5_moe_text", "gemma4_text"])
def test_experts_that_a_precision_map_spares(vllm, tmp_path, name, quant):
    rules = tmp_path / "map.yaml"
    rules.write_text("{version: 1, rules: [{group: experts, layers: 1, type: keep}]}")
    settings = {"group_size": 32} if quant == "int4" else {}
    source = save_in_whole_blocks(name, tmp_path)
    assert_runs(vllm, name, source, quant=quant, precision=rules, set=settings)


def test_block_fp8_of_a_class_that_renames_its_scales(vllm, tmp_path):
    setup = tiny.listed("WRAPPED")["mistral3"]
    saved = replace(setup, text_changes={"head_dim": 64}).save(tmp_path / "saved")
    refold.convert(saved, tmp_path / "m.gguf")  # what transformers saves lacks a key of vLLM's
    refold.convert(tmp_path / "m.gguf", source := tmp_path / "hf")
    options = {"language_model_only": True, "skip_tokenizer_init": False}
    refold.convert(source, tmp_path / "fp8", quant="fp8")
    refold.convert(tmp_path / "fp8", tmp_path / "decoded", dtype="f32")
    expected = families.in_transformers(setup.text, tmp_path / "decoded")
    assert tiny.error(vllm.run(tmp_path / "fp8", **options), expected) < BOUND
    refold.convert(source, tmp_path / "usual", quant="fp8", set={"quant_method": "fp8"})
    with pytest.raises(VllmError, match="weight_scale"):
        vllm.run(tmp_path / "usual", **options)


def test_mxfp8_in_the_form_that_vllm_cannot_load_says_so(vllm, tmp_path):
    report = assert_runs(vllm, "llama", save_in_whole_blocks("llama", tmp_path), quant="mxfp8")
    assert any("vLLM cannot load" in warning for warning in report.warnings)


def test_vllm_misreads_the_short_blocks_that_are_refused(vllm, tmp_path):
    source = families.save("llama", tmp_path / "hf", head_dim=64, intermediate_size=96)
    tensors = models.tensors(source)
    tensors["model.layers.0.mlp.up_proj.weight"] *= 8
    models.save(source, tensors)
    with pytest.raises(refold.RefoldError, match="vLLM would apply the wrong scales"):
        refold.convert(source, tmp_path / "fp8", quant="fp8")
    refold.convert(source, tmp_path / "fp8", quant="fp8", accept="short_blocks")
    expected = families.in_transformers("llama", source)
    assert tiny.error(vllm.run(tmp_path / "fp8"), expected) > 0.3
