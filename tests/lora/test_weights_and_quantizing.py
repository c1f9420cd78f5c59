"""`--lora ADAPTER:WEIGHT`, and `--lora` with `--quant`."""

import shutil

import numpy as np
import pytest

import refold
from tests.support import models, oracles
from tests.support.adapters import assert_same_logits, train

helpers = oracles.module("peft.helpers")


@pytest.mark.parametrize(
    ("weight", "config"),
    [
        ("0.25", {}),
        ("-2", {"use_rslora": True}),
        ("0", {}),
        ("5e-1", {"use_dora": True, "modules_to_save": ["lm_head"]}),
    ],
)
def test_a_weight_is_pefts_rescaling(tiny, tmp_path, weight, config):
    base = tiny("llama", dtype="float32")
    tuned = train(base, tmp_path / "peft", **config)
    report = refold.convert(base, tmp_path / "out", lora=f"{tmp_path / 'peft'}:{weight}")
    with helpers.rescale_adapter_scale(tuned, float(weight)):
        assert_same_logits(tmp_path / "out", tuned)
    assert any("does not apply" in line for line in report.warnings) == ("use_dora" in config)


def test_an_existing_path_keeps_its_meaning(tiny, tmp_path):
    base = tiny("llama", dtype="float32")
    train(base, tmp_path / "run", seed=1)
    tuned = train(base, tmp_path / "run:2")
    refold.convert(base, tmp_path / "out", lora=str(tmp_path / "run:2"))
    assert_same_logits(tmp_path / "out", tuned)
    with pytest.raises(refold.RefoldError, match="between -1000 and 1000"):
        refold.convert(base, tmp_path / "heavy", lora=f"{tmp_path / 'run'}:1e999")


def test_a_weighted_adapter_cannot_be_overwritten(tiny, tmp_path):
    base = tiny("llama", dtype="float32")
    train(base, tmp_path / "peft")
    with pytest.raises(refold.RefoldError, match="source"):
        refold.convert(base, tmp_path / "peft", lora=f"{tmp_path / 'peft'}:0.5", force=True)


@pytest.mark.parametrize(("to", "quant"), [("gguf", "q8_0"), ("hf", "fp8")])
def test_a_quantizer_gets_the_unrounded_sum_unless_a_dtype_is_given(tiny, tmp_path, to, quant):
    base, adapter = tiny("llama"), tmp_path / "peft"
    train(base, adapter, lora_alpha=0.05)

    accept = ["update", "short_blocks"]

    def quantized(source, **options):
        out = tmp_path / f"out.{to}"
        shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
        refold.convert(source, out, to=to, quant=quant, verify=True, accept=accept, **options)
        weights = refold.open(out)
        name = "blk.1.ffn_up.weight" if to == "gguf" else "model.layers.1.mlp.up_proj.weight"
        return np.asarray(weights[name], np.float32)

    for dtype in ("f32", "bf16"):
        refold.convert(base, tmp_path / dtype, lora=adapter, dtype=dtype, accept="update")
    exact, rounded = quantized(tmp_path / "f32"), quantized(tmp_path / "bf16")
    assert not np.array_equal(exact, rounded)
    assert np.array_equal(quantized(base, lora=adapter), exact)
    assert np.array_equal(quantized(base, lora=adapter, dtype="bf16"), rounded)


def test_what_the_quantizer_leaves_in_floats_keeps_its_type(tiny, tmp_path):
    base = tiny("llama")
    train(base, tmp_path / "peft", target_modules=["lm_head"], modules_to_save=["norm"])
    for name, quant in (("plain", None), ("fp8", "fp8-channel")):
        refold.convert(base, tmp_path / name, lora=tmp_path / "peft", quant=quant, verify=True)
    plain, fp8 = (
        {name: t for name, t in models.tensors(tmp_path / each).items() if "_proj" not in name}
        for each in ("plain", "fp8")
    )
    models.assert_same_bits(fp8, plain)
