"""What cannot be decoded is refused by name, and never read as floats."""

import contextlib
import copy

import numpy as np
import pytest

import refold
from tests.quantize.releases import quantizers as made
from tests.quantize.releases.quantizers import PREFIX, random, save_module, torch
from tests.support import cli, models, oracles


def compressed(weights=(), **settings):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32, **dict(weights)}}
    return {"quant_method": "compressed-tensors", "config_groups": {"a": group}, **settings}


ONLINE = {"config_groups": {"r": {"apply": [{"location": "input"}]}}}
UNKNOWN = {
    "aqlm": {"quant_method": "aqlm"},
    "mxfp4": {"quant_method": "mxfp4"},
    "without a quant_method": {"bits": 4, "group_size": 64},
    "checkpoint_format = 'marlin'": made.gptq_scheme(checkpoint_format="marlin"),
    "is_marlin_format = True": made.gptq_scheme(is_marlin_format=True),
    "bits = 5": made.gptq_scheme(5),
    "version = 'gemv'": {"quant_method": "awq", "version": "GEMV"},
    "zero_point = False": {"quant_method": "awq", "zero_point": False},
    "llm-awq": {"quant_method": "awq", "backend": "llm-awq"},
    "format = 'marlin-24'": compressed(format="marlin-24"),
    "type = 'codebook'": compressed({"type": "codebook"}),
    "sparse-24-bitmask": compressed(sparsity_config={"format": "sparse-24-bitmask"}),
    "transform_config": compressed(transform_config=ONLINE),
    "scale_fmt = 'e4m3'": made.fp8_scheme(scale_fmt="e4m3"),
    "fp8 with the tensor model.layers.0": made.fp8_scheme(),
    "no quantization_config says": None,
}


@pytest.fixture(scope="module")
def packed(tiny, tmp_path_factory):
    folder, _ = made.save_quantized(tmp_path_factory.mktemp("in"), tiny("llama"), made.gptq, None)
    return models.tensors(folder), models.config_of(folder)


def relabelled(folder, packed, scheme):
    state, config = packed
    return models.save(folder, state, config | ({"quantization_config": scheme} if scheme else {}))


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_scheme_is_named_and_can_only_be_resharded(tmp_path, packed, name):
    folder = relabelled(tmp_path / "in", packed, UNKNOWN[name])
    for flags in (["--dtype", "bf16"], ["--quant", "fp8"], ["--to", "meta"]):
        result = cli.run("convert", folder, tmp_path / "out", *flags)
        assert result.status == 2
        assert name in " ".join(result.stderr.split())
    refold.convert(folder, tmp_path / "out", max_shard_size="50KB")
    models.assert_same_bits(models.tensors(tmp_path / "out"), packed[0])
    assert models.config_of(tmp_path / "out") == models.config_of(folder)


def test_an_unknown_scheme_is_inspected_and_verified_but_not_compared(tmp_path, packed, tiny):
    folder = relabelled(tmp_path / "in", packed, UNKNOWN["aqlm"])
    assert "aqlm" in cli.run("inspect", folder, "--json").json["warnings"][0]
    assert refold.convert(folder, tmp_path / "out", verify=True).verified == "identical"
    assert refold.diff(folder, tmp_path / "out").verdict == "identical"
    with pytest.raises(refold.RefoldError, match="aqlm"):
        refold.diff(folder, tiny("llama"))
    with pytest.raises(refold.RefoldError, match="aqlm"):
        refold.convert(folder, tmp_path / "model.gguf")


def test_fp8_without_a_config_needs_its_scheme_stated(tmp_path):
    parts, expected = made.fp8(random(128, 256), (128, 128))
    folder = models.save(tmp_path / "in", {PREFIX + leaf: part for leaf, part in parts.items()})
    with pytest.raises(refold.RefoldError, match=r"--set quantization_config\.quant_method=fp8"):
        refold.convert(folder, tmp_path / "out", dtype="f32")
    stated = {"quantization_config.quant_method": "fp8"}
    refold.convert(folder, tmp_path / "out", dtype="f32", set=stated)
    models.assert_same_bits(models.tensors(tmp_path / "out"), {f"{PREFIX}weight": expected})
    assert not (tmp_path / "out" / "config.json").exists()


def nf4():
    packed, state = oracles.module("bitsandbytes.functional").quantize_4bit(
        random(8, 64), quant_type="nf4", compress_statistics=True
    )
    return {"weight": packed} | {f"weight.{k}": v for k, v in state.as_dict(packed=True).items()}


@pytest.fixture(scope="module")
def sound():
    """name: (a module's tensors, their scheme)."""
    int8 = {
        "weight": made.integers(-127, 128, 8, 64, dtype=torch.int8),
        "SCB": random(8),
        "weight_format": torch.tensor(0, dtype=torch.uint8),
    }
    int4 = {
        "weight_packed": made.words(8, 8),
        "weight_scale": random(8, 2),
        "weight_zero_point": made.words(1, 2),
        "weight_shape": torch.tensor([8, 64]),
    }
    nvfp4 = {
        "weight_packed": made.integers(0, 256, 8, 32, dtype=torch.uint8),
        "weight_scale": random(8, 4).to(torch.float8_e4m3fn),
        "weight_global_scale": torch.ones(1),
    }
    awq = {"qweight": made.words(64, 2), "qzeros": made.words(2, 2), "scales": random(2, 16)}
    return {
        "fp8": (made.fp8(random(64, 96))[0], made.fp8_scheme()),
        "gptq": (made.gptq(random(32, 64))[0], made.gptq_scheme(desc_act=True)),
        "awq": (awq, {"quant_method": "awq", "group_size": 32}),
        "int8": (int8, {"quant_method": "bitsandbytes"}),
        "nf4": (nf4(), {"quant_method": "bitsandbytes"}),
        "int4": (int4, compressed({"symmetric": False})),
        "nvfp4": (nvfp4, compressed({"type": "float", "group_size": 16})),
    }


KINDS = ("fp8", "gptq", "awq", "int8", "nf4", "int4", "nvfp4")


def decode(folder):
    return [np.asarray(tensor) for tensor in refold.open(folder, dtype="f32").values()]


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_misshapen_or_strange_tensor_is_refused(tmp_path, sound, kind):
    parts, scheme = sound[kind]
    assert len(decode(save_module(tmp_path, parts, scheme))) == 1
    damaged = [parts | {"pre_quant_scale": random(64)}]
    for leaf, part in parts.items():
        if leaf != "weight_format":
            damaged.append({other: tensor for other, tensor in parts.items() if other != leaf})
        damaged.append(parts | {leaf: torch.cat([part.reshape(-1)] * 2)})
        damaged.append(parts | {leaf: part.reshape(-1)[:0]})
    for state in damaged:
        with pytest.raises(refold.RefoldError, match=r"net\.0\.proj|safetensors"):
            decode(save_module(tmp_path, state, scheme))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gptq", {"g_idx": torch.full((64,), 2, dtype=torch.int32)}, "g_idx names a group"),
        ("gptq", {"g_idx": torch.full((64,), -1, dtype=torch.int32)}, "g_idx names a group"),
        ("fp8", {"weight_scale_inv": random(3, 2)}, r"call for \[2, 3\]"),
        ("fp8", {"weight": random(64, 96)}, "weight_scale_inv, which belongs to no weight"),
        ("int8", {"weight_format": torch.tensor(2, dtype=torch.uint8)}, "a GPU's tiles"),
    ],
)
def test_tensors_that_contradict_the_scheme(tmp_path, sound, kind, changes, message):
    parts, scheme = sound[kind]
    with pytest.raises(refold.RefoldError, match=message):
        decode(save_module(tmp_path, parts | changes, scheme))


@pytest.mark.parametrize(
    ("parts", "scheme", "message"),
    [
        ({"scales": (64,)}, {"quant_method": "awq"}, "a scaled activation"),
        ({"weight": (8, 64), "weight_scale": (8, 2)}, compressed(format="dense"), "'dense'"),
    ],
)
def test_scales_that_act_at_run_time(tmp_path, parts, scheme, message):
    state = {leaf: random(*shape) for leaf, shape in parts.items()}
    with pytest.raises(refold.RefoldError, match=message):
        decode(save_module(tmp_path, state, scheme))


def paths(document):
    for key, value in document.items():
        yield (key,)
        if isinstance(value, dict):
            yield from ((key, *rest) for rest in paths(value))


@pytest.mark.parametrize("kind", KINDS)
def test_an_absurd_setting_is_refused_or_changes_nothing(tmp_path, sound, kind):
    parts, scheme = sound[kind]
    expected = decode(save_module(tmp_path, parts, scheme))
    for *parents, last in paths(scheme):
        for value in (None, 0, -2, 2**70, 1.5, "x", [], [0, 0], {"a": [1]}, True):
            holder = edited = copy.deepcopy(scheme)
            for key in parents:
                holder = holder[key]
            holder[last] = value
            with contextlib.suppress(refold.RefoldError):
                actual = decode(save_module(tmp_path, parts, edited))
                np.testing.assert_array_equal(actual, expected, str(edited))
