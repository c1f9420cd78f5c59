"""transformers renames some tensors as it loads them. A `state_dict()` has the new names, and so
must `--container torch_dist`. torch's own loader is the judge."""

import warnings

import pytest

import refold
from refold.layouts.common.resolve_config import describe_stated
from refold.model.mapping.slots import slots
from refold.spellings.hf import expert_forms, in_hf, loaded_table
from tests.families import tiny, wrapped
from tests.support import models, oracles
from tests.support.gpt_oss import save_mxfp4
from tests.support.models import torch, transformers

KNOWN = [name for name, family in tiny.FAMILIES.items() if in_hf(family).state_dict != "other"]
USUAL = ("llama", "gemma2", "mixtral", "nemotron_h", "gpt_neox", "bert")
SETUPS = tiny.listed("WRAPPED")
START = {"container": "torch_dist", "verify": True}


def load_with_torch(folder, model):
    state = model.state_dict()
    with warnings.catch_warnings(action="ignore"):
        oracles.module("torch.distributed.checkpoint").load(state, checkpoint_id=folder)
    model.load_state_dict(state)
    return model.eval()


def assert_loads_as(folder, expected):
    fresh = type(expected)(transformers.AutoConfig.from_pretrained(folder)).float()
    ours, theirs = load_with_torch(folder, fresh).state_dict(), expected.state_dict()
    reset = [n for n in theirs if n.endswith("balancing_biases")]  # Zaya's, by from_pretrained
    models.assert_same_bits(ours, theirs | {name: ours[name] for name in reset})


@pytest.mark.parametrize("name", KNOWN)
def test_the_loaded_table_has_every_parameter(name):
    """If this fails, put its names last in the family's `older`, with `state_dict="older"`."""
    config, family = tiny.config_of(name), tiny.FAMILIES[name]
    with torch.device("meta"):
        loaded = dict(tiny.class_of(name)(config).named_parameters())
    model = describe_stated(config.to_dict())
    table = loaded_table(family, "fused" if expert_forms(family) else None)
    found = slots(table, model.possible_keys(), model.geometry, model.layers)
    shapes = {slot.name: slot.shape for slot in found}
    assert [name for name, tensor in loaded.items() if shapes.get(name) != tensor.shape] == []


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in USUAL else pytest.mark.slow) for n in KNOWN]
)
def test_torch_loads_it_into_the_model(tmp_path, name):
    source = tiny.save(name, tmp_path / "source")
    report = refold.convert(source, tmp_path / "start", max_shard_size="1MB", **START)
    assert report.verified == "identical"
    assert_loads_as(tmp_path / "start", tiny.load(name, source))


@pytest.mark.parametrize("name", ["qwen3_5_moe", "idefics3"])
def test_torch_loads_a_multimodal_model(tmp_path, name):
    source = SETUPS[name].save(tmp_path / "source")
    refold.convert(source, tmp_path / "start", **START)
    assert_loads_as(tmp_path / "start", wrapped.load(source))


def test_a_release_is_decoded(tmp_path):
    refold.convert(tiny.save("qwen3_moe", tmp_path / "bf16"), tmp_path / "fp8", quant="fp8")
    save_mxfp4(tmp_path / "mxfp4")
    for release in (tmp_path / "fp8", tmp_path / "mxfp4"):
        refold.convert(release, tmp_path / "decoded", dtype="bf16", force=True)
        refold.convert(release, tmp_path / "start", force=True, **START)
        assert "quantization_config" not in models.config_of(tmp_path / "start")
        assert_loads_as(tmp_path / "start", models.load(tmp_path / "decoded"))


def test_what_torch_would_not_load_is_refused(tmp_path):
    source = SETUPS["llava-clip"].save(tmp_path / "llava")
    with pytest.raises(refold.RefoldError, match=r"--text-only\.\n.*--accept state_dict"):
        refold.convert(source, tmp_path / "start", **START)
    refold.convert(source, tmp_path / "start", text_only=True, **START)
    with pytest.raises(refold.RefoldError, match="Leave out --quant"):
        refold.convert(source, tmp_path / "other", quant="fp8", **START)
    with pytest.raises(refold.RefoldError, match="--accept state_dict"):
        refold.convert(tiny.save("inkling2_text", tmp_path / "own"), tmp_path / "other", **START)
