"""torchtitan's models, saved on two processes, against its own export to transformers' names."""

import warnings

import pytest

import refold
from tests.support import cli, models, oracles
from tests.support.models import assert_same_bits, tensors, torch


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe"])
def test_the_last_step_gives_what_torchtitan_exports(saved, expected, tiny, tmp_path, family):
    base = tiny(family, tie_word_embeddings=family == "qwen3")
    report = refold.convert(saved / f"titan-{family}", tmp_path / "hf", base=base, verify=True)
    assert_same_bits(tensors(tmp_path / "hf"), expected(f"titan-{family}"))
    assert report.from_layout == "torchtitan"
    models.load(tmp_path / "hf")


def test_without_a_config_it_keeps_its_names_and_says_so(saved, tmp_path):
    summary = cli.run("inspect", saved / "titan-llama/step-20", "--json").json
    assert (summary["layout"], summary["family"]) == ("torchtitan", None)
    assert any("--base" in warning for warning in summary["warnings"])


def test_a_family_whose_row_order_is_unknown_is_refused(saved, tiny, tmp_path):
    with pytest.raises(refold.RefoldError, match="that of a gemma model"):
        refold.convert(saved / "titan-llama", tmp_path / "hf", base=tiny("gemma"))


def in_version_2(name, tensor):
    """Yield a tensor of version 0.4 as version 0.2 named and cut it."""
    name = name.replace("feed_forward.router", "moe.router").replace("lm_head", "output")
    if "routed_experts" in name:
        name = name.replace("feed_forward.routed_experts", "moe.experts").removesuffix(".weight")
    if "wqkv" in name:  # two groups, of three query heads, a key and a value
        parts = tensor.unflatten(0, (2, 5, -1)).split([3, 1, 1], 1)
        for letter, part in zip("qkv", parts, strict=True):
            yield name.replace("qkv_linear.wqkv", f"w{letter}"), part.flatten(0, 2)
    elif "w13" in name:
        for own, part in zip(("w1", "w3"), tensor.unbind(-3), strict=True):
            yield name.replace("w13", own), part
    else:
        yield name, tensor


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_names_of_an_earlier_version(saved, expected, tiny, tmp_path, family):
    stored = refold.open(saved / f"titan-{family}")
    state = dict(one for n, t in stored.items() for one in in_version_2(n, torch.tensor(t[:])))
    state["freqs_cis"] = torch.ones(4)
    if family == "qwen3_moe":
        state["layers.0.moe.expert_bias"] = torch.ones(12)
    with warnings.catch_warnings(action="ignore"):
        oracles.module("torch.distributed.checkpoint").save(state, checkpoint_id=tmp_path / "old")
    refold.convert(tmp_path / "old", tmp_path / "hf", base=tiny(family))
    assert_same_bits(tensors(tmp_path / "hf"), expected(f"titan-{family}"))


def test_a_bias_that_favours_some_experts_is_not_left_out_unasked(saved, tiny, tmp_path):
    state = {n: torch.tensor(t[:]) for n, t in refold.open(saved / "titan-qwen3_moe").items()}
    state["layers.0.moe.expert_bias"] = torch.arange(12.0)
    with warnings.catch_warnings(action="ignore"):
        oracles.module("torch.distributed.checkpoint").save(state, checkpoint_id=tmp_path / "run")
    with pytest.raises(refold.RefoldError, match="other experts are chosen"):
        refold.convert(tmp_path / "run", tmp_path / "hf", base=tiny("qwen3_moe"))
    refold.convert(tmp_path / "run", tmp_path / "hf", base=tiny("qwen3_moe"), drop="*.expert_bias*")


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe"])
def test_torchtitan_starts_from_what_refold_wrote(saved, expected, tmp_path, family):
    run = saved / f"start-{family}"
    source = tensors(run / "source")
    assert_same_bits({n: t.bfloat16() for n, t in expected(f"start-{family}").items()}, source)
    report = refold.convert(run / "start", tmp_path / "back")
    assert report.from_layout == "torchtitan"
    assert torch.equal(models.logits(tmp_path / "back"), models.logits(run / "source"))


def test_a_bias_that_torchtitan_would_ignore_is_refused(tiny, tmp_path):
    with pytest.raises(refold.RefoldError, match="has no bias on down, gate"):
        refold.convert(tiny("llama", mlp_bias=True), tmp_path / "start", to="torchtitan")
