"""safetensors and torch files, against torch's and safetensors' own readers and writers."""

import argparse
import os
import pickle
import zipfile

import numpy as np
import pytest

import refold
from refold.containers import zip_writer
from refold.write import plan
from tests.support.models import assert_same_bits, bytes_of, config_of, save, tensors, torch

TYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.complex64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
]


def every_type():
    """Random bits, so NaNs with payloads are among them."""
    generator = torch.Generator().manual_seed(0)
    state = {"scalar": torch.tensor(2.5), "empty": torch.zeros(3, 0), "naïve name": torch.ones(2)}
    for number, dtype in enumerate(TYPES):
        limit = 2 if dtype == torch.bool else 256
        raw = torch.randint(limit, (3, 5, 7 * dtype.itemsize), generator=generator)
        state[f"t.{number}"] = raw.to(torch.uint8).view(dtype)
    return state


def assert_opens_as(path, expected):
    weights = refold.open(path)
    assert sorted(weights) == sorted(expected)
    for name, tensor in expected.items():
        values = np.asarray(weights[name])
        assert (values.shape, f"torch.{values.dtype.name}") == (tensor.shape, str(tensor.dtype))
        assert values.tobytes() == bytes_of(tensor), name


def flattened(value, path=()):
    if isinstance(value, torch.Tensor):
        return {".".join(path) or "tensor": value}
    if not isinstance(value, dict | list | tuple):
        return {}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {n: t for key, item in items for n, t in flattened(item, (*path, str(key))).items()}


def test_every_real_file_reads_as_torch_reads_it(real):
    files = [file for file in real.glob("binary/torch-*/*") if file.suffix in (".pt", ".pth")]
    assert len(files) > 30
    for file in files:
        saved = flattened(torch.load(file, weights_only=False))
        wrappers = ("model_state_dict.", "state_dict.")
        for prefix in wrappers:
            saved = {name.removeprefix(prefix): tensor for name, tensor in saved.items()}
        assert_opens_as(file, saved)
    for file in real.glob("binary/*/*.safetensors"):
        assert_opens_as(file, tensors(file.parent))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_views_parameters_and_nesting(tmp_path, protocol, zipped):
    storage = torch.arange(4 * 6 * 10, dtype=torch.float32)
    cube = storage.view(4, 6, 10)
    state = {
        "offset": storage[7:31].view(4, 6),
        "columns": cube[1, :, 2:7],
        "transposed": cube[2].T,
        "permuted": cube.permute(2, 0, 1),
        "stepped": storage[3::7],
        "expanded": storage[:5].expand(3, 5),
        "parameter": torch.nn.Parameter(cube[3].bfloat16()),
        "nested": {"list": [storage[200:203]], 4: storage[9]},
    }
    file = tmp_path / "state.pt"
    torch.save(state, file, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_opens_as(file, flattened(state))


def test_a_copy_keeps_every_bit_through_both_containers(tmp_path):
    state = every_type()
    torch.save(state, tmp_path / "state.pt")
    refold.convert(tmp_path / "state.pt", tmp_path / "safe", max_shard_size="1KB")
    assert_same_bits(tensors(tmp_path / "safe"), state)
    assert not (tmp_path / "safe" / "config.json").exists()
    refold.convert(tmp_path / "safe", tmp_path / "torch", container="torch")
    assert_same_bits(torch.load(tmp_path / "torch/pytorch_model.bin", weights_only=True), state)
    refold.convert(tmp_path / "state.pt", tmp_path / "lone.safetensors")
    assert_same_bits(tensors(tmp_path), state)


@pytest.mark.parametrize("zip64_from", [0, 2000, 2**32 - 1])
def test_our_archives_have_true_checksums_at_any_width(tmp_path, monkeypatch, zip64_from):
    monkeypatch.setattr(zip_writer, "_ZIP64_FROM", zip64_from)
    monkeypatch.setattr(plan, "TILE_BYTES", 64)
    state = every_type()
    refold.convert(save(tmp_path / "safe", state), tmp_path / "torch", container="torch")
    file = tmp_path / "torch/pytorch_model.bin"
    assert zipfile.ZipFile(file).testzip() is None
    assert_same_bits(torch.load(file, weights_only=True, mmap=True), state)
    assert_opens_as(file, state)


def test_a_trainers_checkpoint_gives_its_weights_alone(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 5))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    extras = {"args": argparse.Namespace(rate=0.1), "loss": np.float32(1), "rng": np.arange(3)}
    checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **extras}
    torch.save(checkpoint, tmp_path / "last.ckpt")
    report = refold.convert(tmp_path / "last.ckpt", tmp_path / "out")
    assert_same_bits(tensors(tmp_path / "out"), model.state_dict())
    assert any("training state: optimizer." in note for note in report.notes)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_never_runs(tmp_path, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    state = {"weight": torch.ones(2), "extra": MakesAFolder()}
    torch.save(state, tmp_path / "bad.pt", _use_new_zipfile_serialization=zipped)
    (tmp_path / "bare.pt").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(refold.RefoldError, match="mkdir, which is code"):
        refold.open(tmp_path / "bad.pt")
    with pytest.raises(refold.RefoldError, match=r"not a file of torch\.save"):
        refold.open(tmp_path / "bare.pt")
    assert not (tmp_path / "ran").exists()


def test_any_shard_stands_for_its_set_with_or_without_the_index(tiny, tmp_path):
    refold.convert(tiny("llama"), tmp_path / "shards", max_shard_size="100 kB")
    shards = sorted((tmp_path / "shards").glob("*.safetensors"))
    index = config_of(tmp_path / "shards", "model.safetensors.index.json")
    expected = tensors(tiny("llama"))
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in expected.values())
    assert len(shards) > 3
    assert_opens_as(shards[2], expected)
    (tmp_path / "shards/model.safetensors.index.json").unlink()
    assert_opens_as(shards[2], expected)
    shards[-1].unlink()
    with pytest.raises(refold.RefoldError, match=f"{shards[-1].name} is missing"):
        refold.open(shards[2])
