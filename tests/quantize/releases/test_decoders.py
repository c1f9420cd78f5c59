"""Each decoder against its format's own library, bit for bit."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refold
from refold.model.job import Job
from refold.pipeline.reading import open_source, read_content
from tests.quantize.releases import quantizers as made
from tests.quantize.releases.quantizers import PREFIX, integers, random, save_module, torch, words
from tests.support import models, oracles

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


def assert_decodes(folder, expected, leaf="weight"):
    """To each float type with one rounding, and with nothing else left over."""
    for name, dtype in TYPES.items():
        weights = refold.open(folder, dtype=name)
        assert list(weights) == [PREFIX + leaf]
        actual = np.asarray(weights[PREFIX + leaf], np.float32)
        np.testing.assert_array_equal(actual, expected.to(dtype).float().numpy(), strict=True)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_all_256_fp8_codes(tmp_path, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype)).reshape(8, 32)
    scales = random(2, 4).abs()
    parts = {"weight": codes, "weight_scale_inv": scales}
    save_module(tmp_path, parts, made.fp8_scheme((4, 8)))
    assert_decodes(tmp_path, made.fp8_weight(codes, scales, (4, 8)))


# 576 rows are five blocks, and 192 two: neither block is the rows over the count of scales.
@pytest.mark.parametrize("shape", [(576, 300), (192, 256), (128, 128), (11, 200, 130)])
def test_fp8_blocks_keep_their_configured_size(tmp_path, shape):
    parts, expected = made.fp8(random(*shape) * random(*shape[:-1], 1, seed=1), (128, 128))
    assert_decodes(save_module(tmp_path, parts, made.fp8_scheme((128, 128))), expected)


@pytest.mark.parametrize("stored_as", ["float8_e8m0fnu", "uint8", "float32", "bfloat16"])
def test_fp8_scales_that_are_powers_of_two(tmp_path, stored_as):
    parts, expected = made.fp8(random(64, 96) * random(64, 1, seed=1) ** 3, scale_fmt="ue8m0")
    scales, dtype = parts["weight_scale_inv"], getattr(torch, stored_as)
    parts["weight_scale_inv"] = scales.view(dtype) if dtype.itemsize == 1 else scales.to(dtype)
    assert_decodes(save_module(tmp_path, parts, made.fp8_scheme(scale_fmt="ue8m0")), expected)


@pytest.mark.parametrize(
    ("method", "leaf", "shape"),
    [
        ("fp8", "weight_scale", ()),
        ("fp8", "weight_scale_inv", (1,)),
        ("fp8", "qscale_weight", (1,)),
        ("fp8", "weight_scale", (48,)),
        ("fbgemm_fp8", "weight_scale", (48, 1)),
    ],
)
def test_fp8_scales_by_tensor_and_by_channel(tmp_path, method, leaf, shape):
    codes, scales = random(48, 48).to(torch.float8_e4m3fn), random(*shape, seed=1)
    parts = {"weight": codes, leaf: scales, "input_scale": torch.ones(())}
    save_module(tmp_path, parts, {"quant_method": method, "activation_scheme": "static"})
    expected = made.transformers_fp8()[1]._dequantize_one(codes, scales.reshape(-1, 1))
    assert_decodes(tmp_path, expected)


def test_fp4_experts_of_an_fp8_release(tmp_path):
    codes = integers(-128, 128, 24, 32, dtype=torch.int8)
    scales = integers(120, 130, 24, 2, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    save_module(tmp_path, {"weight": codes, "scale": scales}, made.fp8_scheme((128, 128)))
    assert_decodes(tmp_path, made.transformers_fp8()[1]._dequantize_one(codes, scales))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("size", "reordered"), [(32, False), (64, True), (-1, True)])
def test_gptq(tmp_path, bits, size, reordered):
    parts, expected = made.gptq(random(96, 160), bits, size, reordered)
    scheme = made.gptq_scheme(bits, size, desc_act=reordered)
    assert_decodes(save_module(tmp_path, parts, scheme), expected)


def test_square_gptq_without_g_idx_and_with_its_settings_in_a_file(tmp_path):
    parts, expected = made.gptq(random(96, 96), size=64)
    del parts["g_idx"]
    save_module(tmp_path, parts, None)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64}))
    assert_decodes(tmp_path, expected)


def test_gptq_module_with_settings_of_its_own(tmp_path):
    parts, expected = made.gptq(random(96, 160), 8, 64)
    del parts["g_idx"]
    scheme = made.gptq_scheme(dynamic={r"+:.*\.proj": {"bits": 8, "group_size": 64}, "-:x": {}})
    assert_decodes(save_module(tmp_path, parts, scheme), expected)


@pytest.mark.parametrize("form", ["gptq", "gptq_v2"])
def test_gptq_zero_points_from_0_to_15(tmp_path, form):
    """AutoGPTQ reads the first format, which stores a zero point of 0 as 15."""

    def packed(points):
        fields = points.reshape(2, 4, 8).long() << torch.arange(0, 32, 4)
        return fields.sum(-1).to(torch.int32)

    points = torch.arange(64) * 7 % 16
    layer = made.gptq_layer(4, 32, (32, 64), "cuda_old")
    layer.qweight, layer.qzeros = words(8, 32), packed((points - 1) % 16)
    layer.scales = random(2, 32)
    parts = layer.state_dict() | ({"qzeros": packed(points)} if form == "gptq_v2" else {})
    save_module(tmp_path, parts, made.gptq_scheme(checkpoint_format=form))
    assert_decodes(tmp_path, made.gptq_weight(layer))


def awq(inputs, outputs, size):
    """Random words, so every zero point occurs."""
    groups = inputs // size
    parts = {
        "qweight": words(inputs, outputs // 8),
        "qzeros": words(groups, outputs // 8, seed=1),
        "scales": random(groups, outputs).half(),
    }
    library = made.library_file("awq/utils/packing_utils.py")
    weight = library.dequantize_gemm(
        parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, size
    )
    return parts, weight.T


@pytest.mark.parametrize("outputs", [72, 192])
def test_awq(tmp_path, outputs):
    parts, expected = awq(192, outputs, 64)
    scheme = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
    assert_decodes(save_module(tmp_path, parts, scheme), expected)


def test_awq_with_its_settings_in_a_file(tmp_path):
    parts, expected = awq(96, 40, 32)
    save_module(tmp_path, parts, None)
    settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    (tmp_path / "quant_config.json").write_text(json.dumps(settings))
    assert_decodes(tmp_path, expected)


def group(bits, targets=("Linear",), **weights):
    return {"targets": list(targets), "weights": {"num_bits": bits, **weights}}


COMPRESSED = {
    **{name: {name: ["Linear"]} for name in ("W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK")},
    **{name: {name: ["Linear"]} for name in ("NVFP4", "MXFP4A16", "MXFP8A16")},
    "int4": {"a": group(4, group_size=32)},
    "int4 asymmetric": {"a": group(4, group_size=16, symmetric=False)},
    "int3 asymmetric": {"a": group(3, group_size=32, symmetric=False)},
    "int6 by channel": {"a": group(6, strategy="channel")},
    "int8 asymmetric by tensor": {"a": group(8, strategy="tensor", symmetric=False)},
    # These two have the same count of words for each scale.
    "mixed": {
        "a": group(4, ["re:.*attn.*proj"], group_size=32),
        "b": group(8, ["re:.*mlp.*proj"], group_size=16),
    },
}


def assert_converts_to(folder, out, model):
    refold.convert(folder, out, dtype="bf16")
    actual, state = models.tensors(out), model.state_dict()
    expected = {name: state[name].bfloat16() for name in actual}
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)  # a zero may have either sign
    assert "quantization_config" not in models.config_of(out)
    models.load(out)


@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors(tmp_path, case):
    model = models.make_tiny("llama", num_hidden_layers=1)
    made.compress(model, tmp_path / "in", COMPRESSED[case]).decompress_model(model)
    assert_converts_to(tmp_path / "in", tmp_path / "out", model)


def test_compressed_rows_that_end_inside_a_word(tmp_path):
    model = models.make_tiny("llama", num_hidden_layers=1, intermediate_size=37)
    groups = {"a": group(4, strategy="channel", symmetric=False)}
    made.compress(model, tmp_path / "in", groups).decompress_model(model)
    assert_converts_to(tmp_path / "in", tmp_path / "out", model)


def test_compressed_activation_order(tmp_path):
    """The library no longer reads `weight_g_idx`: it is the same weight with columns reordered."""
    packing = oracles.module("compressed_tensors.compressors.pack_quantized.helpers")
    codes, scales = integers(-8, 8, 24, 64, dtype=torch.int8), random(24, 4)
    groups = (random(64, seed=1).argsort() // 16).int()
    parts = {
        "weight_packed": packing.pack_to_int32(codes, 4),
        "weight_shape": torch.tensor([24, 64]),
        "weight_scale": scales,
        "weight_g_idx": groups,
    }
    groups_config = {"a": group(4, group_size=16, actorder="group")}
    save_module(
        tmp_path, parts, {"quant_method": "compressed-tensors", "config_groups": groups_config}
    )
    assert_decodes(tmp_path, codes * scales[:, groups])


# Rows of 96 and 160 weights end inside blocks of 64.
BITSANDBYTES = {
    "int8": {"load_in_8bit": True},
    "fp4": {"load_in_4bit": True},
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "double": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
    },
    "stored as floats": {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"},
}


@pytest.mark.parametrize("case", BITSANDBYTES)
def test_bitsandbytes(tmp_path, tiny, case):
    source = tiny("llama", num_hidden_layers=1, intermediate_size=224)  # two nested blocks
    model = made.bitsandbytes_model(source, tmp_path / "in", **BITSANDBYTES[case])
    assert_converts_to(tmp_path / "in", tmp_path / "out", model)


def test_conv1d_weights_are_turned_back(tmp_path, tiny):
    source = tiny("gpt2", num_hidden_layers=1)
    made.bitsandbytes_model(source, tmp_path / "in", load_in_8bit=True)
    refold.convert(tmp_path / "in", tmp_path / "out", dtype="bf16")
    actual = models.tensors(tmp_path / "out")
    for name, tensor in models.tensors(source).items():
        torch.testing.assert_close(actual[name], tensor, atol=0.005, rtol=0)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """A weight in each kind of packing, and its values."""
    functional = oracles.module("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(
        random(200, 96), quant_type="nf4", compress_statistics=True
    )
    nf4 = {"weight": packed} | {f"weight.{k}": v for k, v in state.as_dict(packed=True).items()}
    levels = made.dequantized_as_one_row(functional.dequantize_4bit, packed, state)
    cases = [
        (*made.fp8(random(3, 70, 100)), made.fp8_scheme()),
        (*made.gptq(random(96, 160), 3, 32, True), made.gptq_scheme(3)),
        (*made.gptq(random(96, 160)), made.gptq_scheme()),
        (*awq(128, 104, 32), {"quant_method": "awq", "group_size": 32}),
        (nf4, levels, {"load_in_4bit": True}),
    ]
    found = []
    for parts, expected, scheme in cases:
        folder, job = save_module(tmp_path_factory.mktemp("sample"), parts, scheme), Job()
        [tensor] = read_content(open_source(folder, job)).extras.values()
        found.append((tensor, expected.reshape(tensor.rows, -1).numpy()))
    return found


def selections(size):
    places = st.integers(0, size - 1)
    ranges = st.builds(
        lambda a, b, n: range(min(a, b), max(a, b) + 1, n), places, places, st.integers(1, 3)
    )
    return ranges | st.lists(places, min_size=1, max_size=12).map(np.array)


@given(st.data())
def test_any_part_reads_as_it_does_in_the_whole(samples, data):
    for tensor, expected in samples:
        rows, cols = data.draw(selections(tensor.rows)), data.draw(selections(tensor.cols))
        actual = tensor.read(rows, cols, np.dtype(np.float32))
        np.testing.assert_array_equal(actual, expected[np.ix_(rows, cols)])
