"""The plans of real releases, at full size over sparse files."""

import pytest

import refold
from tests.quantize.releases.real_releases import RELEASES, int8, inventory, llama_layer, write
from tests.support import sparse
from tests.support.models import config_of


def planned(folder, **options):
    report = refold.convert(folder, folder.parent / "out", dry_run=True, **options)
    return report, {row["name"]: (row["dtype"], tuple(row["shape"])) for row in report.tensors}


@pytest.mark.parametrize("name", RELEASES)
def test_decoding_and_resharding_are_planned(tmp_path, real, name):
    layer, scheme, billions = RELEASES[name]
    stored, decoded = inventory(config_of(real / name), layer, scheme)
    folder = write(tmp_path / "in", real / name, stored)
    report, tensors = planned(folder, dtype="bf16")
    assert tensors == decoded
    assert round(report.parameters / 1e9, 1) == billions
    assert not any("quantize" in file["name"] for file in report.files)
    assert planned(folder)[1] == stored


def test_the_bitsandbytes_inventory_is_that_of_the_real_index(real):
    folder = real / "llama-3.1-8b-bnb-int8"
    stored, _ = inventory(config_of(folder), llama_layer, int8)
    index = config_of(folder, "model.safetensors.index.json")
    assert stored.keys() == index["weight_map"].keys()
    assert sum(sparse.size_of(*part) for part in stored.values()) == index["metadata"]["total_size"]


@pytest.mark.parametrize(
    ("name", "fewer"),
    [
        ("qwen3-30b-a3b-fp8", {"num_hidden_layers": 3}),
        ("deepseek-v3-fp8", {"num_hidden_layers": 4}),
    ],
)
def test_the_way_back_quantizes_what_the_release_does(tmp_path, real, name, fewer):
    stored, decoded = inventory(config_of(real / name) | fewer, *RELEASES[name][:2])
    folder = write(tmp_path / "in", real / name, decoded)
    assert planned(folder, quant="fp8", set=fewer | {"quantization_config": None})[1] == stored
