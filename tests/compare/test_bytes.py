"""The release gate."""

import numpy as np
import pytest

import refold
from tests.compare.faults import BF16, kinds, load, name, random_llama, save
from tests.support import cli, oracles

EXPERT = "model.layers.0.mlp.experts.3.up_proj.weight"
SHARED = "model.layers.0.mlp.shared_experts.up_proj.weight"


def flipped(values, offset):
    copy = values.copy()
    copy.reshape(-1).view(np.uint8)[offset] ^= 1
    return copy


@pytest.fixture
def release(tmp_path):
    random = np.random.default_rng(0)
    tensors = {key: random.normal(size=(20, 12)).astype(BF16) for key in (EXPERT, SHARED, "head")}
    changed = tensors | {SHARED: flipped(flipped(tensors[SHARED], 30), 100)}
    return save(tmp_path / "a", tensors), save(tmp_path / "b", changed)


def test_one_flipped_bit_in_smollm(smollm, tmp_path):
    tensors, config = load(smollm)
    key, offset = name(17, "up"), 1_500_000
    changed = save(tmp_path, tensors | {key: flipped(tensors[key], offset)}, config)
    result = cli.run("diff", smollm, changed, "--bytes", "--json")
    [mismatch] = result.json["mismatches"]
    assert (result.status, result.json["verdict"]) == (1, "different")
    assert [mismatch[k] for k in ("name", "kind", "bytes", "first_offset")] == [
        key,
        "values",
        1,
        offset,
    ]


def test_sharding_and_container_do_not_matter(tmp_path):
    source = save(tmp_path / "hf", *random_llama(num_hidden_layers=2))
    refold.convert(source, tmp_path / "shards", max_shard_size="300KB", container="torch")
    assert refold.diff(source, tmp_path / "shards", bytes=True).verdict == "identical"
    for ranks in (1, 2):
        refold.convert(source, tmp_path / f"tp{ranks}", to="meta", tp=ranks)
    assert refold.diff(tmp_path / "tp1", tmp_path / "tp2", bytes=True).verdict == "identical"
    renamed = refold.diff(source, tmp_path / "tp1", bytes=True)
    assert (renamed.verdict, len(renamed.only_in_a), len(renamed.only_in_b)) == (
        "different",
        21,
        21,
    )


def test_equal_values_are_not_enough(tmp_path):
    zeros = np.zeros((4, 6), np.float32)
    a = save(tmp_path / "a", dict.fromkeys(("sign", "type", "shape", "same"), zeros))
    changed = {"sign": -zeros, "type": zeros.view(np.int32), "shape": zeros.ravel(), "same": zeros}
    report = refold.diff(a, save(tmp_path / "b", changed), bytes=True)
    assert kinds(report) == {"sign": "values", "type": "dtype", "shape": "shape"}


def test_a_flipped_bit_in_a_gguf_block(tmp_path):
    a, b = tmp_path / "a.gguf", tmp_path / "b.gguf"
    refold.convert(save(tmp_path / "hf", *random_llama(num_hidden_layers=1)), a, quant="q8_0")
    tensors = oracles.module("gguf").GGUFReader(a).tensors
    tensor = next(tensor for tensor in tensors if tensor.name == "blk.0.attn_k.weight")
    b.write_bytes(flipped(np.fromfile(a, np.uint8), tensor.data_offset + 1000).tobytes())
    [mismatch] = refold.diff(a, b, bytes=True).mismatches
    assert [mismatch[k] for k in ("name", "bytes", "first_offset")] == [tensor.name, 1, 1000]


def test_groups_are_counted(release):
    report = refold.diff(*release, bytes=True)
    assert report.groups == {
        "experts": {"tensors": 1, "mismatches": 0},
        "other": {"tensors": 2, "mismatches": 1},
    }
    assert refold.diff(*release, bytes=True, group={"s": "*shared*"}).mismatches[0]["group"] == "s"
    text = cli.run("diff", *release, "--bytes", "--group", "shared=*shared*").stdout
    assert "2 bytes differ, first at offset 30" in text and "shared   1 of 1 tensors differ" in text


@pytest.mark.parametrize(
    ("only", "status"), [("*.experts.*", 0), ("experts", 0), ("*shared*", 1), ("*.expert.*", 2)]
)
def test_only_limits_the_gate(release, only, status):
    assert cli.run("diff", *release, "--bytes", "--only", only, "--only", "head").status == status


@pytest.mark.parametrize("flags", [[], ["--bytes"]])
def test_two_empty_files_never_pass(tmp_path, flags):
    empty = save(tmp_path, {}) / "model.safetensors"
    result = cli.run("diff", empty, empty, *flags)
    assert result.status == 2 and "tensor" in result.stderr
