"""`--quant fp8-channel`, `int4`, `int8` and `nvfp4`, against compressed-tensors itself."""

import numpy as np
import pytest

import refold
from refold.tensors.codec import BF16
from refold.tensors.codecs.nearest import PACKED_INT4, PACKED_INT8, nearest
from tests.layouts.gguf.sketches import activations, write_imatrix
from tests.quantize.releases import quantizers as made
from tests.quantize.releases.quantizers import random, save_module, torch, transformers
from tests.support import models, oracles

quantization = oracles.module("compressed_tensors.quantization")

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2}
PRESETS = {"int4": "W4A16", "int8": "W8A16", "nvfp4": "NVFP4A16", "fp8-channel": "FP8_DYNAMIC"}


def library_scheme(quant, group_size=None, activation_scheme=None):
    scheme = quantization.preset_name_to_scheme(PRESETS[quant], ["Linear"])
    if not activation_scheme:
        scheme.input_activations = None
    if group_size:
        scheme.weights = quantization.QuantizationArgs(
            num_bits=scheme.weights.num_bits, group_size=group_size
        )
    return scheme


def load(folder, loader=transformers.AutoModelForCausalLM):
    model, info = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model.eval()


@pytest.mark.parametrize(
    ("quant", "dtype", "settings"),
    [
        *((quant, dtype, {}) for quant in PRESETS for dtype in ("bfloat16", "float16", "float32")),
        ("int4", "bfloat16", {"group_size": 32}),
        ("int8", "bfloat16", {"group_size": -1}),
        ("fp8-channel", "bfloat16", {"activation_scheme": "dynamic"}),
    ],
)
def test_the_bytes_and_the_logits_are_the_librarys(tmp_path, quant, dtype, settings):
    model = models.make_tiny("qwen2", dtype, **SIZES)
    weight = model.model.layers[0].mlp.up_proj.weight.data
    weight *= (random(384, 1) ** 3).to(weight.dtype)
    weight[5], weight[6, :128], weight[7, 3] = 0, 0, -0.0
    model.save_pretrained(tmp_path / "in")
    made.compress(model, tmp_path / "theirs", {"group_0": library_scheme(quant, **settings)})
    report = refold.convert(
        tmp_path / "in", tmp_path / "ours", quant=quant, set=settings, verify=True
    )
    assert not any("--set" in line for line in report.warnings)
    assert models.config_of(tmp_path / "ours").keys().isdisjoint(settings)
    models.assert_same_bits(*(models.tensors(tmp_path / name) for name in ("ours", "theirs")))
    if dtype == "bfloat16":
        assert torch.equal(*(models.logits(load(tmp_path / name)) for name in ("ours", "theirs")))


@pytest.mark.parametrize("quant", ["int4", "fp8-channel"])
def test_transformers_loads_experts(tmp_path, tiny, quant):
    source = tiny("qwen3_moe", **SIZES, head_dim=32, moe_intermediate_size=128)
    refold.convert(source, tmp_path / "out", quant=quant, accept="activation_scheme")
    refold.convert(tmp_path / "out", tmp_path / "decoded", dtype="bf16")
    assert (
        models.tensors(tmp_path / "out")["model.layers.0.mlp.gate.weight"].dtype == torch.bfloat16
    )
    assert torch.equal(*(models.logits(load(tmp_path / name)) for name in ("out", "decoded")))


def test_transformers_loads_a_multimodal_model_with_its_tower_in_floats(tmp_path):
    eyes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "image_size": 28}
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", **models.SIZES | SIZES},
        vision_config={"model_type": "clip_vision_model", "num_attention_heads": 2, **eyes},
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "in")
    refold.convert(tmp_path / "in", tmp_path / "out", quant="int8")
    model = load(tmp_path / "out", transformers.AutoModelForImageTextToText)
    packed = [name for name in model.state_dict() if name.endswith("weight_packed")]
    assert len(packed) == 7
    assert all("language_model" in name for name in packed)


def test_a_dtype_is_applied_first(tmp_path, tiny):
    source = tiny("llama", dtype="float32", **SIZES)
    refold.convert(source, tmp_path / "once", quant="int8", dtype="bf16")
    refold.convert(source, tmp_path / "bf16", dtype="bf16")
    refold.convert(tmp_path / "bf16", tmp_path / "twice", quant="int8")
    models.assert_same_bits(*(models.tensors(tmp_path / name) for name in ("once", "twice")))


def test_a_precision_map_spares_modules(tmp_path, tiny):
    (rules := tmp_path / "map.yaml").write_text("{version: 1, rules: [{role: down, type: keep}]}")
    refold.convert(tiny("llama", **SIZES), tmp_path / "out", quant="nvfp4", precision=rules)
    assert load(tmp_path / "out").model.layers[0].mlp.down_proj.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("levels", [PACKED_INT4, PACKED_INT8])
def test_a_search_lowers_the_weighted_error_of_every_group(levels):
    generator = np.random.default_rng(0)
    values = generator.standard_t(5, (70, 192)).astype(BF16.dtype).astype(np.float32)
    values[3, :64] = 0
    importance = generator.lognormal(0, 1.5, 192).astype(np.float32)
    codec, top = nearest(levels, (1, 64), BF16), 2 ** (levels.width - 1)

    def errors(scales):
        steps = np.repeat(scales.astype(np.float32), 64, axis=1)
        decoded = np.clip(np.rint(values / steps), -top, top - 1) * steps
        return (importance * (decoded - values) ** 2).reshape(70, 3, 64).sum(axis=2)

    plain = errors(codec.encode(values, "scales"))
    scales = codec.encode_weighted(values, "scales", importance)
    assert (errors(scales) <= plain * 1.01).all()
    assert errors(scales).sum() < 0.75 * plain.sum()
    assert np.array_equal(codec.encode_weighted(values[41:50], "scales", importance), scales[41:50])


@pytest.mark.parametrize(
    ("family", "options", "says"),
    [
        ("llama", {"quant": "int4"}, "rows of 96 values.*--set group_size=32"),
        ("llama", {"quant": "int4", "set": {"group_size": 48}}, "32, 64, 128, -1"),
        ("mixtral", {"quant": "nvfp4", "experts": "fused"}, "Leave out --experts"),
        ("gpt_oss", {"quant": "fp8-channel"}, "--quant mxfp4"),
    ],
)
def test_refusals_say_what_would_work(tmp_path, tiny, family, options, says):
    with pytest.raises(refold.RefoldError, match=says):
        refold.convert(tiny(family), tmp_path / "out", **options)


@pytest.mark.parametrize("quant", PRESETS)
def test_a_nan_is_refused(tmp_path, quant):
    weight = random(8, 128)
    weight[3, 9] = torch.nan
    source = save_module(tmp_path / "in", {"weight": weight}, None)
    with pytest.raises(refold.RefoldError, match="NaN"):
        refold.convert(source, tmp_path / "out", quant=quant)


def test_an_importance_matrix_guides_the_integers(tmp_path, tiny):
    source = tiny("llama", **SIZES)
    shapes = {name: t.shape for name, t in refold.open(source, to="gguf").items()}
    entries = activations(shapes)
    matrix = write_imatrix(tmp_path / "imatrix.gguf", entries)
    importance, name = entries["blk.0.ffn_down.weight"][0], "model.layers.0.mlp.down_proj.weight"

    def error(folder, **options):
        refold.convert(source, tmp_path / folder, quant="int4", verify=True, **options)
        model = load(tmp_path / folder)
        models.logits(model)  # the library decompresses on the first pass
        change = model.state_dict()[name].float() - models.tensors(source)[name].float()
        return (change.numpy() ** 2 * importance).sum()

    assert error("weighted", imatrix=matrix) < 0.75 * error("plain")
    with pytest.raises(refold.RefoldError, match="no effect"):
        refold.convert(source, tmp_path / "nvfp4", quant="nvfp4", imatrix=matrix)
