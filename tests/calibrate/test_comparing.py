"""`diff` and `--verify` pass a calibrated model, and still find what is wrong with one."""

import shutil

import numpy as np
import pytest

import refold
from refold.write import local_destination
from tests.compare import faults
from tests.layouts.gguf import home_made


def test_a_scale_a_lost_row_and_a_swap_are_found(model, text, tmp_path):
    source, result = model("llama"), tmp_path / "model.gguf"
    refold.convert(source, result, quant="q4_k_m", calibrate=text, tokens=256, verify=True)
    assert refold.diff(source, result).verdict == "close"
    tensors, config = faults.load(source)
    scaled, damaged, *swapped = (faults.name(1, role) for role in ("q", "down", "gate", "up"))
    tensors[scaled] = (tensors[scaled] * 1.1).astype(faults.BF16)
    tensors[damaged] = tensors[damaged] * (np.arange(256) != 7)[:, None].astype(faults.BF16)
    tensors |= dict(zip(swapped, map(tensors.get, swapped[::-1]), strict=True))
    faults.save(shutil.copytree(source, tmp_path / "bad"), tensors, config)
    expected = {scaled: "scaled", damaged: "values", **dict.fromkeys(swapped, "swapped")}
    assert faults.kinds(refold.diff(tmp_path / "bad", result)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["q4_k_m", "q8_0"])
def test_every_planted_fault_is_found(quant, text, tmp_path):
    good, config = faults.random_llama(vocab_size=600)
    home_made.save_bpe(source := faults.save(tmp_path / "good", good, config))
    result = tmp_path / "model.gguf"
    refold.convert(source, result, quant=quant, calibrate=text, tokens=256, verify=True, threads=1)
    assert refold.diff(source, result).verdict == refold.diff(result, source).verdict == "close"
    bad, expected = faults.with_every_fault(good, config)
    faults.save(shutil.copytree(source, tmp_path / "bad"), bad)
    found = faults.kinds(refold.diff(tmp_path / "bad", result))
    assert found == {name: kind for name, (kind, _) in expected.items()}


def test_verify_finds_one_flipped_bit(model, text, tmp_path, monkeypatch):
    execute = local_destination.execute

    def flipping(stage, *arguments):
        execute(stage, *arguments)
        data = bytearray(stage.result.read_bytes())
        data[len(data) // 2] ^= 1
        stage.result.write_bytes(data)

    monkeypatch.setattr(local_destination, "execute", flipping)
    options = {"quant": "q4_0", "calibrate": text, "tokens": 256, "verify": True}
    with pytest.raises(refold.RefoldError, match="differs from what was written"):
        refold.convert(model("llama"), tmp_path / "model.gguf", **options)
    assert not list(tmp_path.iterdir())
