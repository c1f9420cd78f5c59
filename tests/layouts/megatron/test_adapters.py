"""Adapters against the same update added to the model's Megatron tensors by hand."""

import pytest
import yaml

import refold
from tests.layouts.megatron.naming import fused_qkv, megatron_args, megatron_state, stacked
from tests.layouts.megatron.running import save_distributed
from tests.support import models, oracles
from tests.support.models import torch

RANK, ALPHA = 4, 10
QKV, FC1 = "self_attention.linear_qkv", "mlp.linear_fc1"
FUSED = {
    QKV: (160, 96),
    "self_attention.linear_proj": (96, 96),
    FC1: (320, 96),
    "mlp.linear_fc2": (96, 160),
}
CANONICAL = {
    QKV: {"q": 96, "k": 32, "v": 32},
    FC1: {"gate": 160, "up": 160},
}


@pytest.fixture(scope="module")
def base(tiny):
    return tiny("llama", dtype="float32")


def factors(stem, outputs, inputs):
    a, b = torch.randn(2, RANK, inputs) * 0.1, torch.randn(2, outputs, RANK) * 0.1
    return {f"{stem}.linear_in.weight": a, f"{stem}.linear_out.weight": b}, b @ a * ALPHA / RANK


def adapted(base, kind):
    """The adapter's stacked tensors, and the Megatron weights that it stands for."""
    torch.manual_seed(0)
    merged, stored = stacked(megatron_state(models.load(base))), {}
    for module, (outputs, inputs) in FUSED.items():
        name = f"decoder.layers.{module}"
        if kind == "canonical" and module in CANONICAL:
            parts = [
                factors(f"{name}.adapter.adapter_{p}", n, inputs)
                for p, n in CANONICAL[module].items()
            ]
            stored |= {key: t for held, _ in parts for key, t in held.items()}
            layers = zip(*(change for _, change in parts), strict=True)
            change = torch.stack(
                [fused_qkv(*x, 2) if module == QKV else torch.cat(x) for x in layers]
            )
        else:
            held, change = factors(f"{name}.adapter", outputs, inputs)
            stored |= held
        weight = merged[f"{name}.weight"] + change
        if kind == "dora":
            magnitude = stored[f"{name}.adapter.weight_magnitude"] = torch.rand(2, outputs) + 0.5
            weight *= (magnitude / weight.norm(dim=2))[..., None]
        merged[f"{name}.weight"] = weight
    return stored, merged


def save(folder, base, stored, prefix="", tp=1, alpha=ALPHA):
    args = megatron_args(models.load(base).config, tensor_model_parallel_size=tp, params_dtype=None)
    save_distributed(folder, {prefix + name: t for name, t in stored.items()})
    peft = {"peft": {"dim": RANK, "alpha": alpha}} if alpha else {}
    (folder / "run_config.yaml").write_text(yaml.safe_dump({"model": args} | peft))
    return folder


@pytest.mark.parametrize("kind", ["fused", "canonical", "dora"])
def test_peft_and_a_merge_give_the_weights_that_the_trainer_used(base, tmp_path, kind):
    stored, merged = adapted(base, kind)
    source = save(tmp_path / "source", base, stored)
    refold.convert(source, tmp_path / "peft")
    refold.convert(base, tmp_path / "merged", lora=source)
    by_peft = oracles.module("peft").PeftModel.from_pretrained(models.load(base), tmp_path / "peft")
    for model in (by_peft.merge_and_unload(), models.load(tmp_path / "merged")):
        torch.testing.assert_close(stacked(megatron_state(model)), merged)


@pytest.mark.parametrize(
    ("kind", "saving", "message"),
    [
        ("dora", {"tp": 2}, "norms rank by rank"),
        ("canonical", {"prefix": "module."}, "rows that belong to other heads"),
        ("fused", {"alpha": None}, "lora_alpha"),
    ],
)
def test_an_adapter_whose_maths_is_not_known_is_refused(base, tmp_path, kind, saving, message):
    source = save(tmp_path / "source", base, adapted(base, kind)[0], **saving)
    with pytest.raises(refold.RefoldError, match=message):
        refold.convert(source, tmp_path / "peft")


def test_an_adapter_of_some_layers_is_written_for_all(base, tmp_path):
    peft = oracles.module("peft")
    settings = peft.LoraConfig(
        target_modules=["v_proj"], layers_to_transform=[1], init_lora_weights=False
    )
    model = peft.get_peft_model(models.load(base), settings)
    model.save_pretrained(tmp_path / "peft")
    refold.convert(tmp_path / "peft", tmp_path / "ours", to="megatron", base=base, verify=True)
    stored = refold.open(tmp_path / "ours")
    a, b = (
        torch.tensor(stored[f"decoder.layers.{QKV}.adapter.linear_{side}.weight"][:])
        for side in ("in", "out")
    )
    before, after = (
        stacked(megatron_state(m))[f"decoder.layers.{QKV}.weight"]
        for m in (models.load(base), model.merge_and_unload())
    )
    torch.testing.assert_close(before + b @ a, after)
