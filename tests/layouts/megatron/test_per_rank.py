"""Per-rank files: what is written, and what is noticed when they are damaged."""

import argparse
import os
import shutil

import numpy as np
import pytest

import refold
from tests.layouts.megatron.running import load_rank
from tests.support import models
from tests.support.cli import run
from tests.support.models import assert_same_bits, tensors, torch

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "gpt_oss", "phi3"]


@pytest.fixture(scope="module")
def base(tiny):
    return tiny("qwen2", tie_word_embeddings=True)


@pytest.fixture
def ranks(base, tmp_path):
    refold.convert(base, tmp_path / "ranks", to="megatron", tp=2, pp=2)
    return tmp_path / "ranks"


def edit(ranks, name, change):
    file = ranks / "release" / name / "model_optim_rng.pt"
    state = load_rank(file)
    change(state)
    torch.save(state, file)


@pytest.mark.parametrize("family", FAMILIES)
def test_parallel_sizes_change_and_nothing_else_does(tiny, tmp_path, family):
    original, grouped = tiny(family), {"moe_grouped_gemm": True}
    refold.convert(original, tmp_path / "a", to="megatron", tp=2, set=grouped, verify=True)
    refold.convert(tmp_path / "a", tmp_path / "b", to="megatron", pp=2)
    refold.convert(tmp_path / "b", tmp_path / "hf")
    assert_same_bits(tensors(tmp_path / "hf"), tensors(original))
    assert torch.equal(models.logits(tmp_path / "hf"), models.logits(original))
    assert refold.diff(original, tmp_path / "a").verdict == "identical"


def test_special_tokens_survive_without_a_generation_config(tiny, tmp_path):
    original = shutil.copytree(tiny("llama", eos_token_id=[2, 5]), tmp_path / "original")
    (original / "generation_config.json").unlink()
    refold.convert(original, tmp_path / "ranks", to="megatron")
    refold.convert(tmp_path / "ranks", tmp_path / "hf")
    assert models.config_of(tmp_path / "hf")["eos_token_id"] == [2, 5]


def test_transformer_engines_names(tiny):
    """As Megatron-Bridge maps them; Transformer Engine itself needs a GPU."""
    source = tiny("qwen3_moe", mlp_only_layers=[0], norm_topk_prob=False)
    names = set(refold.open(source, to="megatron", set={"moe_grouped_gemm": True}))
    assert names >= {
        "decoder.layers.0.self_attention.linear_qkv.layer_norm_weight",
        "decoder.layers.0.mlp.linear_fc1.layer_norm_weight",
        "decoder.layers.1.pre_mlp_layernorm.weight",
        "decoder.layers.1.mlp.experts.linear_fc1.weight11",
        "decoder.layers.1.mlp.experts.linear_fc2.weight0",
    }


def test_open_gives_one_rank_or_all_joined(ranks, base):
    down = tensors(base)["model.layers.1.mlp.down_proj.weight"].float().numpy()
    last = refold.open(ranks, rank=3)["decoder.layers.0.mlp.linear_fc2.weight"]
    whole = refold.open(ranks)["decoder.layers.1.mlp.linear_fc2.weight"]
    np.testing.assert_array_equal(np.asarray(last, np.float32), down[:, 80:])
    np.testing.assert_array_equal(np.asarray(whole, np.float32), down)


@pytest.mark.parametrize(
    "gone", [["00_000"], ["01_001"], ["00_001", "01_001"], ["01_000", "01_001"]]
)
def test_a_missing_rank_is_named(ranks, base, tmp_path, gone):
    for name in gone:
        shutil.rmtree(ranks / f"release/mp_rank_{name}")
    result = run("convert", ranks, tmp_path / "hf", "--base", base)
    assert result.status == 2
    assert all(f"mp_rank_{name}/model_optim_rng.pt" in result.stderr for name in gone)


def test_a_rotary_base_that_was_not_saved_is_a_caveat(ranks, base, tmp_path):
    for rank in os.listdir(ranks / "release"):
        edit(ranks, rank, lambda state: delattr(state["args"], "rotary_base"))
    report = refold.convert(ranks, tmp_path / "guessed", verify=True)
    assert (report.caveats, report.verified) == (["rope_theta"], "close")
    assert refold.convert(ranks, tmp_path / "hf", base=base, verify=True).verified == "identical"


def test_without_arguments_or_a_base_the_maths_must_be_given(tiny, tmp_path):
    base, ranks = tiny("llama"), tmp_path / "ranks"
    refold.convert(base, ranks, to="megatron", tp=2)
    for rank in os.listdir(ranks / "release"):
        edit(ranks, rank, lambda state: state.pop("args"))
    config = models.config_of(base)
    given = {key: value for key, value in config.items() if key.startswith(("num_", "head_"))}
    given |= {key: value for key, value in config.items() if key.endswith("_size")}
    with pytest.raises(refold.RefoldError, match="--accept rope_theta --accept rms_norm_eps"):
        refold.convert(ranks, tmp_path / "hf", set=given)
    given |= {"rope_theta": config["rope_parameters"]["rope_theta"]}
    refold.convert(ranks, tmp_path / "hf", set=given | {"rms_norm_eps": config["rms_norm_eps"]})
    assert torch.equal(models.logits(tmp_path / "hf"), models.logits(base))


def test_without_arguments_a_missing_stage_is_not_taken_for_frozen_layers(ranks, base, tmp_path):
    for rank in os.listdir(ranks / "release"):
        edit(ranks, rank, lambda state: state.pop("args"))
    refold.convert(ranks, tmp_path / "hf", base=base)
    assert_same_bits(tensors(tmp_path / "hf"), tensors(base))
    for name in ("00_001", "01_001"):
        shutil.rmtree(ranks / f"release/mp_rank_{name}")
    with pytest.raises(refold.RefoldError, match=r"after mp_rank_01_000/model_optim_rng.pt may be"):
        refold.convert(ranks, tmp_path / "again", base=base)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda s: s["model"]["decoder.final_layernorm.weight"][5].neg_(),
            "final_layernorm.*differs",
        ),
        (lambda s: s["model"]["output_layer.weight"][5].neg_(), "word_embeddings.*differs"),
        (lambda s: s["model"].pop("decoder.final_layernorm.weight"), "only one of"),
        (lambda s: s["model"].update({"output_layer.weight": torch.ones(3, 96)}), "shapes"),
        (lambda s: s.update(iteration=7), "differ in their iteration"),
    ],
)
def test_ranks_must_agree(ranks, base, tmp_path, change, message):
    edit(ranks, "mp_rank_01_001", change)
    with pytest.raises(refold.RefoldError, match=message):
        refold.convert(ranks, tmp_path / "hf", base=base)
    assert not (tmp_path / "hf").exists()


def test_pickled_code_in_the_arguments_does_not_run(ranks, base, tmp_path):
    class Hook:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    edit(ranks, "mp_rank_00_000", lambda state: setattr(state["args"], "hook", Hook()))
    refold.convert(ranks, tmp_path / "hf")
    assert_same_bits(tensors(tmp_path / "hf"), tensors(base))
    assert not (tmp_path / "ran").exists()


def test_the_files_hold_what_megatron_lm_checks_on_loading(ranks):
    state = load_rank(ranks / "release/mp_rank_01_001/model_optim_rng.pt")
    assert isinstance(state["args"], argparse.Namespace)
    assert (state["checkpoint_version"], state["iteration"]) == (3.0, 0)
    assert vars(state["args"]).items() >= {
        ("num_layers", 2),
        ("hidden_size", 96),
        ("num_attention_heads", 6),
        ("padded_vocab_size", 256),
        ("tensor_model_parallel_size", 2),
        ("pipeline_model_parallel_size", 2),
        ("params_dtype", torch.bfloat16),
    }


def test_biases_that_megatron_cannot_have_alone_are_reported(tiny, tmp_path):
    original = tiny("llama", mlp_bias=True)
    report = refold.convert(original, tmp_path / "ranks", to="megatron", tp=2)
    assert any("start them at zero" in text for text in report.warnings)
    refold.convert(tmp_path / "ranks", tmp_path / "hf")
    assert_same_bits(tensors(tmp_path / "hf"), tensors(original))


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("llama", ["--tp", 4], "4 ranks cannot share 6 attention heads"),
        ("llama", ["--tp", 3], "3 ranks cannot share 2 key/value heads"),
        ("llama", ["--pp", 3], "3 stages cannot share 2 layers"),
        ("llama", ["--set", "hidden_act=relu"], "hidden_act"),
        ("llama", ["--set", 'rope_scaling={"rope_type":"dynamic","factor":2}'], "rope_scaling"),
        ("gemma", [], "cannot hold a gemma"),
    ],
)
def test_what_cannot_be_written_is_refused(tiny, tmp_path, family, flags, message):
    result = run("convert", tiny(family), tmp_path / "out", "--to", "megatron", *flags)
    assert result.status == 2
    assert message in result.stderr
