"""GPT-OSS in each of its forms, judged by transformers' decoder and logits."""

import numpy as np
import pytest

import refold
from refold.tensors.codec import BF16
from refold.tensors.codecs.mxfp4 import MXFP4
from tests.support import cli, oracles
from tests.support.gpt_oss import decoded, save_mxfp4
from tests.support.models import assert_same_bits, config_of, logits, save, tensors, torch

mxfp4 = oracles.module("transformers.integrations.mxfp4")


@pytest.fixture(scope="module", params=[160, 96], ids=["unequal", "square"])
def release(request, tmp_path_factory):
    return save_mxfp4(tmp_path_factory.mktemp("mxfp4"), intermediate_size=request.param)


def test_every_scale_and_code_decodes_as_in_transformers():
    codes = np.arange(16, dtype=np.uint8)
    blocks = np.tile(codes | codes[::-1] << 4, (256, 1))
    scales = np.arange(256, dtype=np.uint8)[:, None]
    ours = MXFP4.decode({"blocks": blocks, "scales": scales}, (256, 32), BF16.dtype)
    theirs = mxfp4.convert_moe_packed_tensors(
        torch.tensor(blocks).reshape(1, 256, 1, 16), torch.tensor(scales)[None]
    )
    np.testing.assert_array_equal(ours.view(np.int16), theirs[0].T.contiguous().view(torch.int16))


def test_every_finite_block_quantizes_back_to_its_values():
    scale, largest = np.meshgrid(np.arange(253), np.arange(8), indexing="ij")
    codes = np.minimum(np.arange(16) % 8, largest.reshape(-1, 1)) | np.arange(16) // 8 << 3
    planes = {
        "blocks": (codes | codes[:, ::-1] << 4).astype(np.uint8),
        "scales": scale.reshape(-1, 1).astype(np.uint8),
    }
    values = MXFP4.decode(planes, (len(codes), 32), np.dtype(np.float32))
    again = {name: MXFP4.encode(values, name) for name in planes}
    assert MXFP4.decode(again, values.shape, values.dtype).tobytes() == values.tobytes()


def test_fresh_values_round_to_the_nearest_code_and_ties_to_even():
    import ml_dtypes

    values = np.random.default_rng(0).integers(-47, 48, (50, 32)).astype(np.float32) / 8
    values[:, 0] = 6
    planes = {name: MXFP4.encode(values, name) for name in MXFP4.planes}
    expected = values.astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    np.testing.assert_array_equal(MXFP4.decode(planes, values.shape, values.dtype), expected)


def test_fused_output_is_what_transformers_decodes(release, tmp_path):
    report = refold.convert(release, tmp_path / "fused", dtype="bf16")
    assert not report.lossy
    assert_same_bits(tensors(tmp_path / "fused"), decoded(tensors(release)))
    assert "quantization_config" not in config_of(tmp_path / "fused")
    from tests.support.models import transformers

    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        release, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fused")
    assert torch.equal(logits(ours), logits(theirs))


def test_split_output_has_each_expert_and_a_warning(release, tmp_path):
    report = refold.convert(release, tmp_path / "split", experts="split")
    assert any("vLLM cannot run them" in warning for warning in report.warnings)
    fused, split = decoded(tensors(release)), tensors(tmp_path / "split")
    experts = "model.layers.1.mlp.experts"
    expected = {
        "gate_proj.weight": fused[f"{experts}.gate_up_proj"][11, :, 0::2].T,
        "up_proj.weight": fused[f"{experts}.gate_up_proj"][11, :, 1::2].T,
        "down_proj.weight": fused[f"{experts}.down_proj"][11].T,
        "gate_proj.bias": fused[f"{experts}.gate_up_proj_bias"][11, 0::2],
        "up_proj.bias": fused[f"{experts}.gate_up_proj_bias"][11, 1::2],
        "down_proj.bias": fused[f"{experts}.down_proj_bias"][11],
    }
    assert_same_bits({name: split[f"{experts}.11.{name}"] for name in expected}, expected)
    refold.convert(tmp_path / "split", tmp_path / "fused")
    assert_same_bits(tensors(tmp_path / "fused"), fused)


@pytest.mark.parametrize("experts", ["fused", "split"])
@pytest.mark.parametrize("layout", ["hf", "gpt-oss"])
def test_quantizing_again_gives_the_same_values(release, tmp_path, experts, layout):
    refold.convert(release, tmp_path / "bf16", dtype="bf16", experts=experts)
    refold.convert(tmp_path / "bf16", tmp_path / "packed", to=layout, quant="MXFP4")
    refold.convert(tmp_path / "packed", tmp_path / "hf")
    assert config_of(tmp_path / "hf")["quantization_config"]["quant_method"] == "mxfp4"
    assert_same_bits(decoded(tensors(tmp_path / "hf")), decoded(tensors(release)))


def test_the_original_layout_is_a_renaming_with_fused_qkv(release, tmp_path):
    refold.convert(release, tmp_path / "original", to="gpt-oss")
    original, source = tensors(tmp_path / "original"), tensors(release)
    attention, experts = "model.layers.1.self_attn", "model.layers.1.mlp.experts"
    expected = {
        "block.1.attn.qkv.weight": torch.cat(
            [source[f"{attention}.{x}_proj.weight"] for x in "qkv"]
        ),
        "block.1.attn.qkv.bias": torch.cat([source[f"{attention}.{x}_proj.bias"] for x in "qkv"]),
        "block.1.mlp.mlp1_weight.blocks": source[f"{experts}.gate_up_proj_blocks"],
        "block.1.mlp.mlp2_weight.scales": source[f"{experts}.down_proj_scales"],
        "block.1.mlp.gate.weight": source["model.layers.1.mlp.router.weight"],
    }
    assert_same_bits({name: original[name] for name in expected}, expected)
    refold.convert(tmp_path / "original", tmp_path / "back")
    assert_same_bits(tensors(tmp_path / "back"), source)
    for name in ("back", release):
        refold.convert(tmp_path / name, tmp_path / "bf16", dtype="bf16", force=True)
        if name == "back":
            through_original = logits(tmp_path / "bf16")
    assert torch.equal(through_original, logits(tmp_path / "bf16"))


def test_the_original_layout_has_the_released_names_and_keys(real, tmp_path):
    source = save_mxfp4(tmp_path / "source")
    refold.convert(source, tmp_path / "original", to="gpt-oss")
    released = real / "gpt-oss-20b" / "original"
    assert config_of(tmp_path / "original").keys() == config_of(released).keys()
    types = config_of(released, "dtypes.json").items()
    ours = {n: t for n, t in types if not n.startswith("block.") or n.split(".")[1] in ("0", "1")}
    assert config_of(tmp_path / "original", "dtypes.json") == ours


def test_blocks_and_scales_may_lie_in_different_shards(release, tmp_path):
    refold.convert(release, tmp_path / "sharded", max_shard_size="1KB")
    places = config_of(tmp_path / "sharded", "model.safetensors.index.json")["weight_map"]
    stem = "model.layers.0.mlp.experts.down_proj"
    assert places[f"{stem}_blocks"] != places[f"{stem}_scales"]
    assert_same_bits(tensors(tmp_path / "sharded"), tensors(release))
    refold.convert(tmp_path / "sharded", tmp_path / "fused", dtype="bf16")
    assert_same_bits(tensors(tmp_path / "fused"), decoded(tensors(release)))


def test_scales_beyond_the_float_range_are_counted(release, tmp_path):
    state = tensors(release)
    state["model.layers.0.mlp.experts.down_proj_scales"][0, 0, 0] = 254
    state["model.layers.0.mlp.experts.down_proj_blocks"][0, 0, 0] = 0x71  # 0.5 and 6, 16 times
    source = save(tmp_path / "source", state, config_of(release))
    assert refold.convert(source, tmp_path / "out", dtype="bf16", accept="overflow").overflows == 16


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        ({"num_local_experts": 11}, [], "the config implies"),
        ({}, ["--quant", "mxfp4", "--experts", "split"], "fused experts"),
        ({"rms_norm_eps": 1e-3}, ["--to", "gpt-oss"], "rms_norm_eps"),
    ],
)
def test_refusals(release, tmp_path, change, flags, cause):
    source = save(tmp_path / "source", tensors(release), config_of(release) | change)
    result = cli.run("convert", source, tmp_path / "out", *flags)
    assert (result.status, cause in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "out").exists()
