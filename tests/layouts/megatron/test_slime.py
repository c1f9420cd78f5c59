"""slime's forms. It is no package, so the runs here are built after its source."""

import pytest

import refold
from tests.families import heads, wrapped
from tests.layouts.megatron import families
from tests.layouts.megatron.naming import megatron_args, megatron_state, stacked
from tests.layouts.megatron.running import load_rank, save_distributed
from tests.support import models
from tests.support.models import assert_same_bits, tensors, torch

SLIME = {"to": "megatron", "set": {"layer_spec": "slime"}}
ONE_RANK = "release/mp_rank_00/model_optim_rng.pt"
TOWER = "model.visual."


@pytest.mark.parametrize(
    "name", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
)
def test_a_tower_is_transformers_own_module_beside_the_language_model(tmp_path, name):
    source = families.save_multimodal(name, tmp_path / "hf")
    refold.convert(source, tmp_path / "whole", **SLIME, verify=True)
    refold.convert(source, tmp_path / "text", **SLIME, text_only=True)
    text, whole = (load_rank(tmp_path / each / ONE_RANK)["model"] for each in ("text", "whole"))
    tower = wrapped.load(source).model.visual.state_dict(prefix=TOWER)
    assert_same_bits(whole, tower | {f"language_model.{key}": t for key, t in text.items()})


def test_qwen3_vl_moe_normalises_its_scores_although_no_key_says_so(tmp_path):
    source = families.save_multimodal("qwen3_vl_moe", tmp_path / "hf")
    refold.convert(source, tmp_path / "run", **SLIME)
    args = load_rank(tmp_path / "run" / ONE_RANK)["args"]
    assert (args.moe_router_pre_softmax, args.position_embedding_type) == (False, "mrope")


@pytest.mark.parametrize("flags", [{"container": "torch_dist"}, {"tp": 2, "pp": 2}])
def test_a_model_with_its_tower_returns_without_a_base(tmp_path, flags):
    source = families.save_multimodal("qwen3_5_moe", tmp_path / "hf")
    refold.convert(source, tmp_path / "run", **SLIME, **flags)
    refold.convert(tmp_path / "run", tmp_path / "back", experts=families.form_of_experts(source))
    assert_same_bits(tensors(tmp_path / "back"), tensors(source))
    assert refold.diff(source, tmp_path / "back").config == []


@pytest.mark.parametrize("prefix", [TOWER, "vision_model."])
def test_a_runs_own_tower_is_taken_and_not_the_bases(tmp_path, prefix):
    base = families.save_multimodal("qwen3_vl", tmp_path / "hf")
    refold.convert(base, tmp_path / "start", **SLIME)
    saved = load_rank(tmp_path / "start" / ONE_RANK)
    del saved["args"].hf_config
    saved["model"] = {k.replace(TOWER, prefix): t + (TOWER in k) for k, t in saved["model"].items()}
    torch.save(saved, tmp_path / "start" / ONE_RANK)
    refold.convert(tmp_path / "start", tmp_path / "back", base=base)
    expected = {name: tensor + (TOWER in name) for name, tensor in tensors(base).items()}
    assert_same_bits(tensors(tmp_path / "back"), expected)


def test_an_indexers_rotated_rows_lie_at_the_end_of_each_head(tmp_path):
    sizes = {"index_head_dim": 48, "qk_rope_head_dim": 16}
    source = families.save("glm_moe_dsa", tmp_path / "hf", **sizes)
    refold.convert(source, tmp_path / "run", **SLIME)
    ours, theirs = load_rank(tmp_path / "run" / ONE_RANK)["model"], tensors(source)
    for name in ("wq_b.weight", "wk.weight", "k_norm.weight", "k_norm.bias"):
        by_head = theirs[f"model.layers.2.self_attn.indexer.{name}"].unflatten(0, (-1, 48))
        expected = by_head.roll(-16, 1).flatten(0, 1)
        assert torch.equal(ours[f"decoder.layers.2.self_attention.{name}"], expected)
    refold.convert(tmp_path / "run", tmp_path / "back", experts=families.form_of_experts(source))
    assert_same_bits(tensors(tmp_path / "back"), theirs)


@pytest.mark.parametrize("has_base", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_a_critic_whose_arguments_name_no_head_scores_each_token(tiny, tmp_path, tied, has_base):
    base = tiny("qwen3", dtype="float32", tie_word_embeddings=tied)
    actor, value = models.load(base), torch.nn.Linear(96, 1).requires_grad_(False)
    state = stacked(megatron_state(actor)) | value.state_dict(prefix="output_layer.")
    run = save_distributed(tmp_path / "run", state, megatron_args(actor.config))
    refold.convert(run, tmp_path / "critic", base=base if has_base else None)
    expected = value(actor.model(torch.tensor(models.TOKENS)).last_hidden_state)
    torch.testing.assert_close(models.logits(heads.load(tmp_path / "critic")), expected)
