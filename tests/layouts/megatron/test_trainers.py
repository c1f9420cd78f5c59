"""The folders and configs of NeMo and Megatron-Bridge, and arguments that change the weights."""

import argparse
import shutil
import tarfile

import pytest
import yaml

import refold
from tests.layouts.megatron.naming import LLAMA_3, megatron_args, megatron_state, stacked
from tests.layouts.megatron.running import save_distributed
from tests.support import models
from tests.support.cli import run
from tests.support.models import assert_same_bits, tensors, torch

LLAMA = {"rope_parameters": LLAMA_3, "max_position_embeddings": 16384, "rms_norm_eps": 1e-5}
COMMON = {
    "num_layers": 2,
    "hidden_size": 96,
    "ffn_hidden_size": 160,
    "num_attention_heads": 6,
    "num_query_groups": 2,
    "kv_channels": None,
    "layernorm_epsilon": "1e-5",
    "rotary_base": 500000,
    "position_embedding_type": "rope",
    "share_embeddings_and_output_weights": False,
}
NEMO_1 = COMMON | {
    "mcore_gpt": True,
    "activation": "fast-swiglu",
    "normalization": "rmsnorm",
    "bias": False,
    "encoder_seq_length": 16384,
    "max_position_embeddings": "${.encoder_seq_length}",
    "override_vocab_size": 200,
    "scale_positional_embedding": True,
    "scale_factor": 32,
}
CORE = COMMON | {
    "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
    "gated_linear_unit": True,
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "seq_length": 16384,
    "vocab_size": 200,
    "tensor_model_parallel_size": 4,
}


@pytest.fixture(scope="module")
def model():
    return models.make_tiny("llama", **LLAMA)


@pytest.fixture(scope="module")
def base(tiny):
    return tiny("llama", **LLAMA)


def write(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(document if isinstance(document, str) else yaml.safe_dump(document))


def packed(folder):
    with tarfile.open(folder.with_suffix(".nemo"), "w") as archive:
        archive.add(folder, ".")
    return folder.with_suffix(".nemo")


def nemo_1(folder, state):
    save_distributed(folder / "model_weights", stacked(state, "model."))
    write(folder / "model_config.yaml", NEMO_1 | {"tensor_model_parallel_size": 4})
    write(folder / f"{'3f' * 16}_tokenizer.model", "tokens")
    return packed(folder)


def nemo_1_by_stages(folder, state):
    write(folder / "model_config.yaml", NEMO_1 | {"pipeline_model_parallel_size": 2})
    write(folder / f"{'3f' * 16}_tokenizer.model", "tokens")
    for stage, ends in enumerate((("embedding",), ("output_layer", "decoder.final"))):
        own = {n: t for n, t in state.items() if n.startswith((f"decoder.layers.{stage}", *ends))}
        own = {f"model.{n.replace(f'layers.{stage}', 'layers.0')}": t for n, t in own.items()}
        (folder / f"tp_rank_00_pp_rank_00{stage}").mkdir()
        torch.save(own, folder / f"tp_rank_00_pp_rank_00{stage}/model_weights.ckpt")
    return packed(folder)


def nemo_2(folder, state):
    save_distributed(folder / "weights", stacked(state, "module."))
    config = CORE | {"scale_factor": 32.0, "old_context_len": 8192, "high_freq_factor": 4}
    write(folder / "context/model.yaml", {"config": config})
    write(folder / "context/nemo_tokenizer/tokenizer.model", "tokens")
    return folder


def bridge(folder, state, nested=False):
    step = save_distributed(folder / "iter_0000300", stacked(state))
    own = {"rope_scaling": True, "rope_scaling_factor": 32.0}
    write(step / "run_config.yaml", {"model": own | ({"transformer": CORE} if nested else CORE)})
    write(step / "tokenizer/tokenizer.model", "tokens")
    write(folder / "latest_checkpointed_iteration.txt", "300\n")
    (folder / "iter_0000400").mkdir()  # a save that was interrupted
    return folder


def bridge_nested(folder, state):
    return bridge(folder, state, nested=True) / "iter_0000300"


@pytest.mark.parametrize("save", [nemo_1, nemo_1_by_stages, nemo_2, bridge, bridge_nested])
def test_each_trainers_checkpoint_stands_alone(model, base, tmp_path, save):
    source, out = save(tmp_path / "source", megatron_state(model)), tmp_path / "hf"
    refold.convert(source, out)
    assert_same_bits(tensors(out), tensors(base))
    assert torch.equal(models.logits(out), models.logits(base))
    assert {file.name for file in out.iterdir()} == {
        "config.json",
        "model.safetensors",
        "tokenizer.model",
    }
    assert run("inspect", source, "--json").json["layout"] == "megatron"


def test_newer_releases_keep_the_arguments_among_the_chunks(model, base, tmp_path):
    common = [{"args": argparse.Namespace(**megatron_args(model.config))}]
    state = stacked(megatron_state(model)) | {"common_state/shard_0_1": common}
    refold.convert(save_distributed(tmp_path / "source", state), tmp_path / "hf")
    assert torch.equal(models.logits(tmp_path / "hf"), models.logits(base))


def test_interleaved_rotary_pairs_and_zero_centered_norms(tmp_path):
    model = models.make_tiny("qwen3", dtype="float32")
    model.save_pretrained(tmp_path / "original")
    pairs = torch.arange(24).reshape(2, 12).T.flatten()  # 0, 12, 1, 13 and so on
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if any(part in name for part in ("q_proj", "k_proj", "q_norm", "k_norm")):
                weight.copy_(weight.unflatten(0, (-1, 24))[:, pairs].flatten(0, 1))
            weight -= float("norm" in name)
    args = megatron_args(model.config, rotary_interleaved=True, apply_layernorm_1p=True)
    source = save_distributed(tmp_path / "source", stacked(megatron_state(model)), args)
    refold.convert(source, tmp_path / "hf")
    assert_same_bits(tensors(tmp_path / "hf"), tensors(tmp_path / "original"))


def test_frozen_tensors_come_from_the_base_and_are_listed(model, base, tmp_path):
    state = stacked(megatron_state(model))
    del state["embedding.word_embeddings.weight"], state["decoder.layers.mlp.linear_fc1.weight"]
    state["decoder.final_layernorm.weight"] *= 2
    source = save_distributed(tmp_path / "source", state, megatron_args(model.config))
    with pytest.raises(refold.RefoldError, match=r"(?s)lacks embedding.word_emb.*--base"):
        refold.convert(source, tmp_path / "hf")
    (tmp_path / "config").mkdir()
    shutil.copy(base / "config.json", tmp_path / "config")
    with pytest.raises(refold.RefoldError, match="The base cannot supply them"):
        refold.convert(source, tmp_path / "hf", base=tmp_path / "config")
    result = run("convert", source, tmp_path / "hf", "--base", base, "--json")
    expected = tensors(base)
    expected["model.norm.weight"] *= 2
    assert_same_bits(tensors(tmp_path / "hf"), expected)
    assert "Copied from the base, as the run did not save them: embedding.word_e" in result.stdout


@pytest.mark.parametrize(("family", "key"), [("qwen2", "add_qkv_bias"), ("qwen3", "qk_layernorm")])
def test_what_the_run_did_without_is_not_taken_for_frozen(model, tiny, tmp_path, family, key):
    state, args = stacked(megatron_state(model)), megatron_args(model.config)
    with pytest.raises(refold.RefoldError, match=f"{key}=False"):
        refold.convert(
            save_distributed(tmp_path / "run", state, args), tmp_path / "hf", base=tiny(family)
        )


@pytest.mark.parametrize(
    ("stated", "options", "rows", "warning"),
    [
        (None, {}, 256, "all 256 rows were kept"),
        (None, {"set": {"vocab_size": 210}}, 210, None),
        (None, {"base": True}, 200, None),
        (190, {"base": True}, 200, None),  # the config rounds the tokenizer's size up
        (230, {"base": True}, 230, "The base has 200"),  # the run added tokens
    ],
)
def test_the_size_of_the_vocabulary(model, base, tmp_path, stated, options, rows, warning):
    state, args = stacked(megatron_state(model)), megatron_args(model.config, vocab_size=stated)
    source = save_distributed(tmp_path / "source", state, args)
    options = {"base": base} if "base" in options else options
    report = refold.convert(source, tmp_path / "hf", **options)
    head = tensors(tmp_path / "hf")["lm_head.weight"]
    assert torch.equal(head, state["output_layer.weight"][:rows])
    assert models.config_of(tmp_path / "hf")["vocab_size"] == rows
    warnings = " ".join(text for text in report.warnings if "tokenizer" not in text)
    assert warning in warnings if warning else not warnings


@pytest.mark.parametrize(
    ("unit", "tokens", "rows"), [(128, 200, 200), (8, 200, 256), (128, 210, 256)]
)
def test_rows_are_cut_only_if_they_are_padding(model, base, tmp_path, unit, tokens, rows):
    state = stacked(megatron_state(model))
    sizes = {"make_vocab_size_divisible_by": unit, "tensor_model_parallel_size": 1}
    args = megatron_args(model.config, vocab_size=None, **sizes)
    source = save_distributed(tmp_path / "source", state, args)
    words = ["[UNK]", "[CLS]", "[SEP]", *(f"w{n}" for n in range(3, tokens))]
    (source / "vocab.txt").write_text("\n".join(words))
    refold.convert(source, tmp_path / "hf", base=base)
    assert torch.equal(
        tensors(tmp_path / "hf")["lm_head.weight"], state["output_layer.weight"][:rows]
    )


def test_a_run_that_states_no_depth_is_not_filled_up_to_the_bases(model, tiny, tmp_path):
    args = megatron_args(model.config, num_layers=None)
    source = save_distributed(tmp_path / "source", stacked(megatron_state(model)), args)
    depth = model.config.num_hidden_layers
    base = tiny(model.config.model_type, num_hidden_layers=depth + 1)
    with pytest.raises(refold.RefoldError, match="--set num_hidden_layers"):
        refold.convert(source, tmp_path / "hf", base=base)
    refold.convert(source, tmp_path / "hf", base=base, set={"num_hidden_layers": depth})
    assert len(models.load(tmp_path / "hf").model.layers) == depth


@pytest.mark.parametrize(
    "change",
    [
        {"normalization": "LayerNorm"},
        {"rotary_percent": 0.5},
        {"position_embedding_type": "learned_absolute"},
        {"swiglu": False},
        {"softmax_scale": 0.3},
        {"num_experts": 4, "moe_router_pre_softmax": True},
        {"num_experts": 4, "moe_router_score_function": "sigmoid"},
        {"window_size": (4, 0), "window_attn_skip_freq": 2},
    ],
)
def test_other_maths_is_refused_and_can_still_be_inspected(model, tmp_path, change):
    state, args = stacked(megatron_state(model)), megatron_args(model.config, **change)
    source = save_distributed(tmp_path / "source", state, args)
    with pytest.raises(refold.RefoldError, match=r"the run had \w+=.*cannot have"):
        refold.convert(source, tmp_path / "hf")
    assert len(run("inspect", source, "--json").json["tensors"]) == len(state)


@pytest.mark.parametrize("value", [-1, 0, 2**70, "many", [[1]], {"a": 1}, float("nan"), True])
def test_absurd_arguments_give_no_other_exception(tmp_path, value):
    model = models.make_tiny("qwen3_moe", num_local_experts=3, num_hidden_layers=1)
    args = megatron_args(model.config, window_size=(4, 0), use_rope_scaling=True)
    source = save_distributed(tmp_path / "source", megatron_state(model))
    statuses = set()
    for key in [*args, "moe_layer_freq", "window_attn_skip_freq", "hf_config", "old_context_len"]:
        torch.save({"args": argparse.Namespace(**args | {key: value})}, source / "common.pt")
        try:
            refold.convert(source, tmp_path / "hf", dry_run=True)
            statuses.add("converted")
        except refold.RefoldError:
            statuses.add("refused")
    assert statuses == {"converted", "refused"}


@pytest.mark.parametrize("inner", [".", "model"])
def test_verl_keeps_the_config_and_tokenizer_beside_its_weights(model, base, tmp_path, inner):
    actor = tmp_path / "actor"
    save_distributed(actor / inner / "dist_ckpt", stacked(megatron_state(model)))
    write(actor / inner / "huggingface/config.json", (base / "config.json").read_text())
    write(actor / inner / "huggingface/tokenizer.json", "{}")
    write(actor / "transformer_config.json", "{}")
    report = refold.convert(actor, tmp_path / "hf")
    assert_same_bits(tensors(tmp_path / "hf"), tensors(base))
    assert torch.equal(models.logits(tmp_path / "hf"), models.logits(base))
    written = {path.name for path in (tmp_path / "hf").iterdir()}
    assert written == {"config.json", "model.safetensors", "tokenizer.json"}
    assert not report.warnings
