"""The corners of safetensors, against its own library."""

import json

import numpy as np
import pytest

import refold
from tests.support import cli, models, oracles
from tests.support.models import torch

safetensors = oracles.module("safetensors")


def test_f4_is_listed_decoded_and_copied(tmp_path):
    pairs = torch.tensor([[0x21, 0xF8, 0x73], [0x54, 0x06, 0x9A]], dtype=torch.uint8)
    model = models.save(tmp_path / "f4", {"w": pairs.view(torch.float4_e2m1fn_x2)})
    [row] = cli.run("inspect", model, "--tensors", "--json").json["tensors"]
    assert (row["dtype"], row["shape"], row["bytes"]) == ("F4", [2, 6], 6)
    values = [[0.5, 1, -0.0, -6, 1.5, 6], [2, 3, 4, 0, -1, -0.5]]
    assert np.asarray(refold.open(model)["w"], np.float32).tolist() == values
    assert refold.open(model)["w"][1, 1:4].astype(float).tolist() == values[1][1:4]
    assert cli.run("inspect", model, "--check").status == 0
    refold.convert(model, tmp_path / "out", verify=True)
    models.assert_same_bits(models.tensors(tmp_path / "out"), models.tensors(model))
    with pytest.raises(refold.RefoldError, match="cannot hold F4"):
        refold.convert(model, tmp_path / "torch", container="torch")


@pytest.mark.parametrize("dtype", ["F6_E2M3", "F6_E3M2"])
def test_f6_is_copied_and_compared(tmp_path, dtype):
    header = json.dumps({"w": {"dtype": dtype, "shape": [4, 3], "data_offsets": [0, 9]}}).encode()
    for name, data in (("a", bytes(range(9))), ("b", bytes(range(1, 10)))):
        (tmp_path / f"{name}.safetensors").write_bytes(
            len(header).to_bytes(8, "little") + header + data
        )
    a, b, out = (tmp_path / f"{name}.safetensors" for name in ("a", "b", "out"))
    refold.convert(a, out, verify=True)
    assert safetensors.deserialize(out.read_bytes()) == safetensors.deserialize(a.read_bytes())
    assert refold.diff(a, b, exact=True).verdict == "different"


def test_check_finds_bytes_after_the_last_tensor(tmp_path):
    file = models.save(tmp_path, {"w": torch.ones(2, 3)}) / "model.safetensors"
    assert cli.run("inspect", file, "--check").status == 0
    file.write_bytes(file.read_bytes() + bytes(5))
    with pytest.raises(safetensors.SafetensorError):
        models.tensors(tmp_path)
    checked = cli.run("inspect", file, "--check")
    assert (checked.status, "5 bytes that no tensor covers" in checked.stdout) == (1, True)
