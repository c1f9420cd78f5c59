"""What rounding leaves of a merged adapter, against the share worked out from whole tensors."""

import re

import numpy as np
import pytest

import refold
from refold.lora.retention import Stored, refuse_lost_update
from refold.model.model import Change
from refold.tensors.leaves import InMemory
from refold.tensors.notes import Notes
from tests.support import adapters
from tests.support.models import torch

UP = "model.layers.1.mlp.up_proj"
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
TYPES = [
    ("gguf", "q4_0"),
    ("hf", "int4"),
    ("hf", "nvfp4"),
    ("hf", "fp8"),
    ("mlx", "q4"),
    ("mlc", "q4f16_1"),
]


@pytest.fixture(scope="module")
def base(tiny):
    return tiny("llama", **SIZES)


def adapter(folder, share):
    """Save an adapter whose update has this share of the size of the weights, and return that."""
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(shape, generator=generator) for shape in ((8, 256), (512, 8)))
    b *= share * 0.1 / (b @ a).std()
    state = {f"base_model.model.{UP}.lora_{x}.weight": t for x, t in (("A", a), ("B", b))}
    adapters.save(folder, state, r=8, lora_alpha=8, target_modules=["up_proj"])
    return (b @ a).numpy()


def values(source):
    return np.asarray(refold.open(source, to="hf", dtype="f32")[f"{UP}.weight"])


def true_share(after, before, update):
    return np.vdot(values(after) - values(before), update) / np.vdot(update, update)


def stated_share(texts):
    return int(re.search(r"(\d+)% of the adapter's update", " ".join(texts))[1]) / 100


@pytest.mark.parametrize(("to", "quant"), TYPES)
def test_a_merge_into_the_same_type_is_refused_with_the_true_share(base, tmp_path, to, quant):
    update = adapter(tmp_path / "peft", 0.01)
    release, out, options = tmp_path / "release", tmp_path / "out", {"to": to, "quant": quant}
    refold.convert(base, release, **options)
    with pytest.raises(refold.RefoldError, match="--accept update") as refusal:
        refold.convert(release, out, lora=tmp_path / "peft", **options)
    assert not out.exists()
    report = refold.convert(release, out, lora=tmp_path / "peft", accept="update", **options)
    assert report.accepted == ["update"] and not any("changed" in note for note in report.notes)
    truth = true_share(out, release, update)
    assert stated_share([str(refusal.value)]) == pytest.approx(truth, abs=0.08)
    refold.convert(base, tmp_path / "right", lora=tmp_path / "peft", **options)
    assert true_share(tmp_path / "right", release, update) > 0.8


def test_a_grid_that_floats_hide_is_found_too(base, tmp_path):
    adapter(tmp_path / "peft", 0.01)
    refold.convert(base, tmp_path / "q4.gguf", quant="q4_0")
    refold.convert(tmp_path / "q4.gguf", tmp_path / "decoded", dtype="f32")
    with pytest.raises(refold.RefoldError, match="Rounding to Q4_0 leaves"):
        refold.convert(
            tmp_path / "decoded", tmp_path / "m.gguf", lora=tmp_path / "peft", quant="q4_0"
        )


def test_bf16_that_swallows_an_update_is_refused_before_anything_is_written(base, tmp_path):
    update, options = adapter(tmp_path / "peft", 0.0005), {"lora": tmp_path / "peft"}
    with pytest.raises(refold.RefoldError, match="--dtype f32"):
        refold.open(base, **options)
    report = refold.convert(base, tmp_path / "out", accept="update", **options)
    truth = true_share(tmp_path / "out", base, update)
    assert stated_share(report.notes) == pytest.approx(truth, abs=0.03)
    assert stated_share(refold.convert(base, tmp_path / "f32", dtype="f32", **options).notes) == 1


@pytest.mark.parametrize(
    "options", [{"quant": "q2_k"}, {"quant": "q8_0"}, {"fit": "5bpw"}], ids=str
)
def test_a_quantizers_noise_is_not_taken_for_loss(base, tmp_path, options):
    adapter(tmp_path / "peft", 0.0005)
    report = refold.convert(base, tmp_path / "m.gguf", lora=tmp_path / "peft", **options)
    assert not report.accepted


def test_a_whole_saved_tensor_counts_as_an_update(base, tmp_path):
    refold.convert(base, tmp_path / "q8.gguf", quant="q8_0")
    head = np.asarray(refold.open(tmp_path / "q8.gguf")["output.weight"])
    adapter(tmp_path / "factors", 0)
    saved = {"base_model.model.lm_head.weight": torch.tensor(head) + 5e-5 * torch.randn(head.shape)}
    tuned = adapters.edited(tmp_path / "factors", tmp_path / "peft", lambda state: state | saved)
    with pytest.raises(refold.RefoldError, match=r"leaves \d% .*lm_head"):
        refold.convert(tmp_path / "q8.gguf", tmp_path / "m.gguf", lora=tuned, quant="q8_0")


def test_an_update_along_the_weights_is_not_confused_with_a_types_shrinking():
    random = np.random.default_rng(0)
    before = random.normal(size=(64, 256))
    exact = 1.001 * before + 0.001 * random.normal(size=before.shape)
    before, exact, held = (InMemory(x.astype(np.float32)) for x in (before, exact, 0.7 * exact))
    kept = refuse_lost_update([Stored("w", Change(before, exact), held)], Notes())
    assert kept == pytest.approx(1, abs=0.01)
