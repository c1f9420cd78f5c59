"""Families with recurrent layers, in the shapes that their conformance cases do not have."""

import json
import re

import pytest

import refold
from tests.families import checks, mtp, tiny
from tests.layouts.gguf import home_made
from tests.support import adapters, llama_cpp, models
from tests.support.models import torch

_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 160}
_NO_MAMBA = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
_MULTIPLIERS = {
    "embedding_multiplier": 32**0.5,
    "lm_head_multiplier": 0.039,
    "key_multiplier": 0.39,
}
_MULTIPLIERS |= {"attention_in_multiplier": 1.1, "attention_out_multiplier": 0.94}
_MULTIPLIERS |= {"ssm_in_multiplier": 1.25, "ssm_out_multiplier": 0.24}
_MULTIPLIERS |= {"mlp_multipliers": [0.88, 0.59], "ssm_multipliers": [0.35, 0.25, 0.7, 1.5, 0.45]}
VARIANTS = {  # the family, changes to its tiny config, and the architecture that they call for
    "dense-nemotron": (
        "nemotron_h",
        {"hybrid_override_pattern": "M-*-M", "mlp_bias": True},
        "nemotron_h",
    ),
    "nemotron-nano": ("nemotron_h", {"moe_latent_size": None}, "nemotron_h_moe"),
    "dense-granite": ("granitemoehybrid", _DENSE | {"mamba_n_groups": 1}, "granitehybrid"),
    "rotary-granite": ("granitemoehybrid", {"position_embedding_type": "rope"}, "granitehybrid"),
    "granite-3": ("granitemoehybrid", _DENSE | _NO_MAMBA, "granite"),
    "granite-3-moe": ("granitemoehybrid", _NO_MAMBA, "granitemoe"),
    "falcon-without-norm": ("falcon_h1", {"mamba_rms_norm": False}, "falcon-h1"),
    "tied-falcon": ("falcon_h1", _MULTIPLIERS | {"tie_word_embeddings": True}, "falcon-h1"),
    "dense-jamba": ("jamba", {"num_experts": 1, "num_experts_per_tok": 1}, "jamba"),
}


def restated(folder, without=(), **changes):
    config = {key: value for key, value in models.config_of(folder).items() if key not in without}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize(("name", "changes", "architecture"), VARIANTS.values(), ids=VARIANTS)
def test_a_variant_runs_and_comes_back(tmp_path, name, changes, architecture):
    folder, path = tiny.save(name, tmp_path / "hf", **changes), tmp_path / "model.gguf"
    assert checks.llama_cpp_error(name, folder, path) < checks.BOUND
    assert llama_cpp.metadata(path)["general.architecture"][1] == architecture
    refold.convert(path, tmp_path / "back", verify=True)
    back, original = (models.logits(tiny.load(name, f)) for f in (tmp_path / "back", folder))
    torch.testing.assert_close(back, original, rtol=0, atol=1e-4)


def test_a_lone_group_is_read_from_llama_quantizes_file(tmp_path):
    folder = tiny.save("bamba", tmp_path / "hf", mamba_n_groups=1)
    refold.convert(folder, tmp_path / "whole.gguf")
    theirs = llama_cpp.quantize(tmp_path / "whole.gguf", tmp_path / "q8.gguf", "q8_0")
    assert llama_cpp.tensors(theirs)["blk.0.ssm_norm.weight"][1] == (512,)
    assert refold.diff(folder, theirs).verdict == "close"


_WIDE_HEADS = {"mamba_n_heads": 8}  # the converter takes them to have 64 values
_NEMOTRON = {"mamba_num_heads": 16, "n_groups": 2, "n_group": 1, "topk_group": 1}
_OF_EXPERTS = ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group")
_AS_PATTERN = {"num_hidden_layers": 4, "norm_eps": 1e-3}
_KIMI = {"first_k_dense_replace": 1, "moe_router_activation_func": "sigmoid"}
_KIMI["linear_attn_config"] = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 8}
_KIMI["linear_attn_config"] |= {"head_dim": 64, "short_conv_kernel_size": 3}
RELEASES = {  # the family, changes to its tiny config, keys that releases lack, and those they have
    "mamba": ("mamba", {}, (), {}),
    "falcon-mamba": ("falcon_mamba", {}, (), {}),
    "mamba2": ("mamba2", {}, (), {}),
    "jamba": ("jamba", {}, (), {}),
    "nemotron-moe": (
        "nemotron_h",
        _NEMOTRON,
        ("layers_block_type",),
        _AS_PATTERN | {"hybrid_override_pattern": "ME*E"},
    ),
    "nemotron": (
        "nemotron_h",
        _NEMOTRON | {"hybrid_override_pattern": "M-*-"},
        ("layers_block_type", *_OF_EXPERTS),
        _AS_PATTERN | {"hybrid_override_pattern": "M-*-"},
    ),
    "granite": ("granitemoehybrid", _WIDE_HEADS, (), {"layer_types": ["mamba", "attention"]}),
    "dense-granite": (
        "granitemoehybrid",
        _WIDE_HEADS | _DENSE,
        (),
        {"layer_types": ["mamba", "attention"]},
    ),
    "granite-3": ("granitemoehybrid", _WIDE_HEADS | _DENSE | _NO_MAMBA, (), _NO_MAMBA),
    "lfm2": ("lfm2", {}, ("intermediate_size",), {"block_ff_dim": 700}),
    "kimi": ("kimi_linear", {"num_expert_group": 1, "topk_group": 1}, ("layer_types",), _KIMI),
    "lfm2-moe": ("lfm2_moe", {}, (), {}),
    "qwen3-next": ("qwen3_next", {}, (), {"full_attention_interval": 3}),
    "qwen3.5-moe": ("qwen3_5_moe_text", {}, (), {"full_attention_interval": 3}),
}


@pytest.mark.parametrize(("name", "changes", "lacks", "has"), RELEASES.values(), ids=RELEASES)
def test_the_converters_file_is_the_same_model(tmp_path, name, changes, lacks, has):
    folder = restated(tiny.save(name, tmp_path / "hf", **changes), lacks, **has)
    if name == "jamba":  # its converter takes no other kind of vocabulary
        (folder / "tokenizer.json").unlink()
        home_made.save_sentencepiece(folder)
    if name == "kimi_linear":  # transformers saves its dense MLP under a name that no release has
        refold.convert(folder, folder := tmp_path / "as-released")
    theirs = llama_cpp.convert(folder, tmp_path / "theirs.gguf", pre="llama-bpe", raw_config=True)
    refold.convert(theirs, tmp_path / "back")
    result = refold.diff(folder, tmp_path / "back")
    assert (result.config, result.mismatches, result.passed) == ([], [], True)


def test_multipliers_go_into_the_weights_and_come_out_again(tmp_path):
    folder = tiny.save("falcon_h1", tmp_path / "hf", mamba_n_heads=6, **_MULTIPLIERS)
    for quant in ("bf16", "q4_k_m"):
        ours = tmp_path / f"{quant}.gguf"
        refold.convert(folder, ours, quant=quant, verify=True)
        refold.convert(ours, tmp_path / quant, verify=True)
        assert models.config_of(tmp_path / quant).items() >= _MULTIPLIERS.items()
        assert refold.diff(folder, ours).verdict == "close"
    # The converter's file does not say what they were.
    restated(folder, mamba_d_head=64)
    theirs = llama_cpp.convert(folder, tmp_path / "theirs.gguf", "f32", pre="llama-bpe")
    assert refold.diff(folder, theirs, base=folder).passed
    refold.convert(theirs, tmp_path / "back")
    back, original = (models.logits(tiny.load("falcon_h1", f)) for f in (tmp_path / "back", folder))
    assert tiny.error(back, original) < 1e-4


def test_a_language_model_that_kept_its_wrappers_names_and_class_converts(tmp_path):
    plain = tiny.save("qwen3_5_moe_text", tmp_path / "plain")
    stored = models.tensors(plain).items()
    tensors = {
        re.sub(r"^model\.(language_model\.)?", "model.language_model.", n): t for n, t in stored
    }
    config = models.config_of(plain) | {"architectures": ["Qwen3_5MoeForConditionalGeneration"]}
    pruned = models.save(tmp_path / "pruned", tensors, config)
    for folder in (plain, pruned):
        refold.convert(folder, folder.with_suffix(".gguf"))
    llama_cpp.assert_same_tensors(pruned.with_suffix(".gguf"), plain.with_suffix(".gguf"))


def test_kimi_k3_is_not_taken_for_kimi_linear(tmp_path):
    folder = restated(tiny.save("kimi_linear", tmp_path / "hf"), attn_res_block_size=12)
    assert refold.convert(folder, tmp_path / "copy").family is None


def test_hash_numbers_that_the_config_does_not_give_are_only_copied(tmp_path):
    folder = restated(tiny.save("qwen4_exp_text", tmp_path / "hf"), seed=7)
    refold.convert(folder, tmp_path / "copy", experts="split")
    torch.testing.assert_close(models.tensors(tmp_path / "copy"), models.tensors(folder))
    with pytest.raises(refold.RefoldError, match="layer_multipliers does not hold the numbers"):
        refold.convert(folder, tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("name", "has", "kept"),
    [
        ("falcon_h1", {}, {"mlp_multipliers": [2.0, 0.5]}),
        ("qwen4_exp_text", {}, {"ple_layer_ids": [1]}),
        ("kimi_linear", _KIMI | {"layer_types": None}, {"layer_types": ["full_attention"]}),
    ],
)
def test_one_layer_is_cut_out(tmp_path, name, has, kept):
    folder = restated(tiny.save(name, tmp_path / "hf"), **has)
    refold.convert(folder, tmp_path / "cut", layers="1")
    assert tiny.load(name, tmp_path / "cut").config.to_dict().items() >= kept.items()


def test_an_adapter_is_not_written_for_multiplied_weights(tmp_path):
    folder = tiny.save("falcon_h1", tmp_path / "hf")
    adapters.train(tiny.load("falcon_h1", folder), tmp_path / "adapter", target_modules=["k_proj"])
    with pytest.raises(refold.RefoldError, match="multipliers in its weights"):
        refold.convert(tmp_path / "adapter", tmp_path / "adapter.gguf", base=folder)


@pytest.mark.parametrize(
    ("name", "make_mtp", "form"),
    [
        ("qwen3_next", mtp.of_qwen, "split"),
        (
            "qwen3_5_moe_text",
            mtp.of_qwen,
            "fused",
        ),  # beside an MTP layer that is split
        ("nemotron_h", mtp.of_nemotron, "split"),
    ],
)
def test_a_releases_mtp_layer_has_roles(tmp_path, name, make_mtp, form):
    plain = tiny.save(name, tmp_path / "plain")
    refold.convert(plain, tmp_path / "split", experts="split")
    refold.convert(plain, tmp_path / "formed", experts=form)
    split = models.tensors(tmp_path / "split")
    mtp_tensors = make_mtp(split)
    config = models.config_of(plain) | {"num_nextn_predict_layers": 1}
    release = tmp_path / "release"
    models.save(release, models.tensors(tmp_path / "formed") | mtp_tensors, config)
    home_made.save_bpe(release)

    refold.convert(release, tmp_path / "fused", experts="fused")
    assert not any(".experts.0." in stored for stored in models.tensors(tmp_path / "fused"))
    refold.convert(tmp_path / "fused", tmp_path / "back", experts="split")
    torch.testing.assert_close(
        models.tensors(tmp_path / "back"), split | mtp_tensors, rtol=0, atol=0
    )
    assert checks.llama_cpp_error(name, release, tmp_path / "model.gguf") < checks.BOUND
