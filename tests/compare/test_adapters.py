"""Adapters are compared by what they do to the model."""

import json

import numpy as np
import pytest

import refold
from refold.compare import verify
from tests.compare import faults
from tests.compare.faults import kinds, name, random_llama, save

SHAPES = {"q": (256, 256), "v": (64, 256), "gate": (512, 256), "up": (512, 256), "o": (256, 256)}
RANK, ALPHA = 4, 8


def random_factors(size=0.02):
    random = np.random.default_rng(0)
    return {
        name(layer, role): (
            size * random.normal(size=(rows, RANK)),
            random.normal(size=(RANK, cols)),
        )
        for layer in range(2)
        for role, (rows, cols) in SHAPES.items()
    }


def save_peft(folder, factors, dtype=np.float32, **changes):
    tensors = {}
    for key, (b, a) in factors.items():
        module = f"base_model.model.{key.removesuffix('.weight')}"
        tensors[f"{module}.lora_A.weight"] = a.astype(dtype)
        tensors[f"{module}.lora_B.weight"] = b.astype(dtype)
    config = {"peft_type": "LORA", "r": len(a), "lora_alpha": ALPHA, "target_modules": ".*_proj"}
    save(folder, tensors, file="adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save(tmp_path_factory.mktemp("base"), *random_llama(num_hidden_layers=2))


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return save_peft(tmp_path_factory.mktemp("adapter"), random_factors())


def test_other_factors_of_the_same_update(adapter, tmp_path):
    factors = random_factors()
    padded = {
        key: (np.pad(b[:, ::-1] / 2, ((0, 0), (4, 0))), np.pad(a[::-1], ((4, 0), (0, 0)), "edge"))
        for key, (b, a) in factors.items()
    }
    padded[name(0, "k")] = (np.zeros((64, 8)), np.ones((8, 256)))
    other = save_peft(tmp_path / "padded", padded, lora_alpha=4 * ALPHA)
    assert refold.diff(adapter, other).verdict == "identical"
    turn = np.linalg.qr(np.random.default_rng(1).normal(size=(RANK, RANK)))[0]
    turned = {key: (b @ turn, turn.T @ a) for key, (b, a) in factors.items()}
    assert refold.diff(adapter, save_peft(tmp_path / "turned", turned)).verdict == "close"


@pytest.mark.parametrize(("dtype", "size"), [(faults.BF16, 0.02), (np.float16, 1e-6)])
def test_rounded_factors_are_close(tmp_path, dtype, size):
    a, b = (save_peft(tmp_path / str(t), random_factors(size), t) for t in (np.float32, dtype))
    assert refold.diff(a, b).verdict == "close"


def test_a_lost_scale_is_named(adapter, tmp_path):
    report = refold.diff(adapter, save_peft(tmp_path, random_factors(), use_rslora=True))
    assert [(m["kind"], m["detail"]) for m in report.mismatches] == [("scaled", "B = A * 2")] * 10


def test_faults_in_an_adapter(adapter, base, tmp_path):
    factors = random_factors()
    b, a = factors[name(0, "q")]
    gate, up = name(1, "gate"), name(1, "up")
    factors |= {name(0, "q"): (faults.interleaved(b, 8), a), gate: factors[up], up: factors[gate]}
    factors[name(1, "v")][0][7] = 0
    del factors[name(0, "o")]
    report = refold.diff(adapter, save_peft(tmp_path, factors), base=base)
    expected = {name(0, "q"): "rotary-order", name(1, "v"): "values"}
    assert kinds(report) == expected | {gate: "swapped", up: "swapped"}
    assert report.only_in_a == [name(0, "o")]


@pytest.mark.parametrize(
    "options",
    [
        {"to": "peft", "set": {"module_names": "internlm2"}},
        {"to": "nemo", "tp": 2, "pp": 2},
        {"to": "nemo-canonical", "tp": 2},
        {"to": "gguf"},
    ],
)
def test_every_form_is_the_same_adapter(adapter, base, tmp_path, options):
    output = tmp_path / "out"
    assert (
        refold.convert(adapter, output, base=base, verify=True, **options).verified == "identical"
    )
    report = refold.diff(adapter, output, base=base)
    assert (report.verdict, report.tensors) == ("identical", 10)


@pytest.mark.parametrize("options", [{}, {"dtype": "f32"}, {"to": "gguf", "quant": "q4_k_m"}])
def test_a_merge_verifies(adapter, base, tmp_path, options):
    report = refold.convert(base, tmp_path / "out", lora=adapter, verify=True, **options)
    assert (report.verified, report.edited) == ("close", ["--lora"])
    assert kinds(refold.diff(base, tmp_path / "out")).keys() == random_factors().keys()


def test_verify_sees_a_merge_that_did_not_happen(adapter, base, tmp_path, monkeypatch):
    unmerged = verify.locate(base)
    monkeypatch.setattr(verify, "locate", lambda path: unmerged)
    with pytest.raises(refold.RefoldError, match="layers 0-1, q_proj"):
        refold.convert(base, tmp_path / "out", lora=adapter, verify=True, accept="update")


def test_an_adapter_is_not_compared_with_a_model(adapter, base):
    with pytest.raises(refold.RefoldError, match="--lora"):
        refold.diff(base, adapter)
