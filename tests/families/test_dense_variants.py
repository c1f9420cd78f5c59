"""Other shapes of the dense families than the one that the conformance test has for each."""

import json

import pytest

import refold
from tests.families import checks, tiny
from tests.families.settings.dense import FULL, LLAMA_3, SLIDING
from tests.support import adapters, llama_cpp, models
from tests.support.models import torch

NARROW = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
SHARING_3N = NARROW | {
    "num_hidden_layers": 25,
    "intermediate_size": 512,
    "num_kv_shared_layers": 5,
    "layer_types": None,
    "activation_sparsity_pattern": None,
    "vocab_size_per_layer_input": 580,
}
DENSE_4 = {"enable_moe_block": False, "attention_k_eq_v": False, "final_logit_softcapping": None}
VARIANTS = {
    "gemma-4-e2b": ("gemma4_text", DENSE_4),
    "gemma-4-31b": (
        "gemma4_text",
        {"enable_moe_block": False, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
        | {"use_bidirectional_attention": "vision"},
    ),
    "exaone-4-32b": (
        "exaone4",
        NARROW | {"num_hidden_layers": 64, "sliding_window": 5, "layer_types": None},
    ),
    "falcon-7b": ("falcon", {"new_decoder_architecture": False, "num_kv_heads": None}),
    "falcon-11b": ("falcon", {"num_ln_in_parallel_attn": 1}),
    "redpajama": ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "gelu_fast"}),
    "bigcode-with-all-heads": ("gpt_bigcode", {"multi_query": False, "num_key_value_heads": 8}),
    "stablelm-3b": ("stablelm", dict.fromkeys(("qk_layernorm", "use_parallel_residual"), False)),
    "apertus-8b": ("apertus", {"rope_parameters": LLAMA_3}),
}
REFUSED = {
    "falcon-rw": (
        "falcon",
        {"alibi": True, "parallel_attn": False, "new_decoder_architecture": False}
        | {"multi_query": False, "num_kv_heads": 8},
        "alibi is true",
    ),
    "falcon-with-biases": ("falcon", {"bias": True}, "has no bias"),
    "bitnet-2b": ("bitnet", {"hidden_act": "relu2"}, 'hidden_act is "relu2"'),
    "smollm3-otherwise": ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
    "exaone-of-other-depth": (
        "exaone4",
        {"sliding_window": 5, "layer_types": [SLIDING, FULL]},
        "64 layers",
    ),
    "olmo3-with-two-bases": (
        "olmo3",
        {"rope_parameters": {SLIDING: {"rope_theta": 9.0}, FULL: {"rope_theta": 70.0}}},
        "rope_local_base_freq",
    ),
    "gemma-3-scaled-in-windows": (
        "gemma3_text",
        {"rope_parameters": {SLIDING: LLAMA_3, FULL: {"rope_theta": 70.0}}},
        "rope_local_scaling",
    ),
    "gemma-4-encoder": ("gemma4_text", {"use_bidirectional_attention": "all"}, "is_causal"),
    "gemma-3n-less-sparse": (
        "gemma3n_text",
        {"activation_sparsity_pattern": [0.5, 0.0]},
        "sparsity",
    ),
    "neox-with-relu": ("gpt_neox", {"hidden_act": "relu"}, 'would be "gelu'),
    "mpt-scaled": ("mpt", {"attn_config": {"softmax_scale": 0.5}}, "softmax_scale"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_runs_it_and_it_comes_back(tmp_path, variant):
    name, changes = VARIANTS[variant]
    folder, path = tiny.save(name, tmp_path / "hf", **changes), tmp_path / "model.gguf"
    assert checks.llama_cpp_error(name, folder, path) < checks.BOUND
    refold.convert(path, tmp_path / "back", dtype="bf16")
    models.assert_same_bits(models.tensors(tmp_path / "back"), models.tensors(folder))
    back, original = (models.logits(tiny.load(name, f)) for f in (tmp_path / "back", folder))
    torch.testing.assert_close(back, original)


@pytest.mark.parametrize("variant", REFUSED)
def test_what_llama_cpp_would_get_wrong_is_refused_and_still_copied(tmp_path, variant):
    name, changes, reason = REFUSED[variant]
    folder = tiny.save(name, tmp_path / "hf", **changes)
    with pytest.raises(refold.RefoldError, match=reason):
        refold.convert(folder, tmp_path / "model.gguf")
    # A changed fact makes refold write the config in its own words.
    report = refold.convert(folder, tmp_path / "copy", set={"max_position_embeddings": 300})
    assert (report.family, report.warnings) == (name, [])
    copy, original = (models.logits(tiny.load(name, f)) for f in (tmp_path / "copy", folder))
    assert torch.equal(copy, original)


def test_llama_cpp_runs_a_gemma_3n_that_shares_keys(tmp_path):
    """llama.cpp's sparsity takes the deviation of a sample, and its GELU is a table of F16.

    25 layers of random weights blow those differences up, unless the MLPs add little.
    """
    folder = tiny.save("gemma3n_text", tmp_path / "hf", **SHARING_3N)
    state = models.tensors(folder)
    state |= {name: t / 32 for name, t in state.items() if "post_feedforward_layernorm" in name}
    models.save(folder, state)
    assert checks.llama_cpp_error("gemma3n_text", folder, tmp_path / "model.gguf") < checks.BOUND
    refold.convert(tmp_path / "model.gguf", tmp_path / "back", dtype="bf16")
    models.assert_same_bits(models.tensors(tmp_path / "back"), state)
    back, original = (tiny.load("gemma3n_text", f) for f in (tmp_path / "back", folder))
    torch.testing.assert_close(models.logits(back), models.logits(original))


@pytest.mark.parametrize("name", ["gemma4_text", "apertus"])
def test_a_cut_renumbers_what_the_config_or_the_keys_give_for_each_layer(tmp_path, name):
    changes = {"num_hidden_layers": 4} | (VARIANTS["gemma-4-31b"][1] if "gemma" in name else {})
    folder, path = tiny.save(name, tmp_path / "hf", **changes), tmp_path / "model.gguf"
    refold.convert(folder, path)
    refold.convert(folder, tmp_path / "cut", layers="1-3")
    refold.convert(path, tmp_path / "cut.gguf", layers="1-3")
    assert len(tiny.load(name, tmp_path / "cut").model.layers) == 3
    assert refold.diff(tmp_path / "cut", tmp_path / "cut.gguf").verdict == "identical"


def test_what_gemma_3n_lacks_is_filled_with_zeros_that_quantize_and_copy(tmp_path):
    folder = tiny.save("gemma3n_text", tmp_path / "hf", **SHARING_3N | {"intermediate_size": 64})
    ours, whole = tmp_path / "ours.gguf", tmp_path / "whole.gguf"
    refold.convert(folder, ours, quant="q8_0", verify=True)
    refold.convert(folder, whole)
    llama_cpp.assert_same_tensors(ours, llama_cpp.quantize(whole, tmp_path / "theirs.gguf", "q8_0"))
    refold.convert(ours, tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == ours.read_bytes()


def test_rows_that_are_not_padding_are_never_cut(tmp_path):
    refold.convert(tiny.save("gemma3n_text", tmp_path / "hf"), tmp_path / "model.gguf")
    with pytest.raises(refold.RefoldError, match="not padding"):
        settings = {"vocab_size_per_layer_input": 580}
        refold.convert(tmp_path / "model.gguf", tmp_path / "back", set=settings)


def test_gemma_4_as_released_keeps_the_keys_that_no_layer_uses(tmp_path):
    """Releases give the sizes of full attention by name, and store k and v in every layer."""
    saved = tiny.save("gemma4_text", tmp_path / "saved", **DENSE_4)
    state, config = models.tensors(saved), models.config_of(saved)
    for name in [name for name in state if ".self_attn.k_" in name or ".self_attn.v_" in name]:
        state[name.replace(".0.", ".2.").replace(".1.", ".3.")] = -state[name]
    del config["per_layer_config"]
    folder = models.save(saved, state, config | {"global_head_dim": 32})
    assert checks.llama_cpp_error("gemma4_text", folder, tmp_path / "model.gguf") < checks.BOUND
    refold.convert(tmp_path / "model.gguf", tmp_path / "back", dtype="bf16")
    models.assert_same_bits(models.tensors(tmp_path / "back"), state)


def test_mpts_slope_travels_and_is_refused_where_transformers_would_ignore_it(tmp_path):
    folder = tiny.save("mpt", tmp_path / "hf", attn_config={"alibi_bias_max": 16})
    refold.convert(folder, tmp_path / "model.gguf")
    assert llama_cpp.metadata(tmp_path / "model.gguf")["mpt.attention.max_alibi_bias"][1] == 16
    report = refold.convert(tmp_path / "model.gguf", tmp_path / "back", accept="alibi_bias_max")
    assert models.config_of(tmp_path / "back")["attn_config"]["alibi_bias_max"] == 16
    assert report.accepted == ["alibi_bias_max"]


@pytest.mark.parametrize("name", ["gpt2", "bloom"])
def test_an_adapter_merges_into_a_release_whose_names_have_no_prefix(tmp_path, name):
    folder = tiny.save(name, tmp_path / "hf")
    tuned = adapters.train(tiny.load(name, folder), tmp_path / "lora", target_modules="all-linear")
    models.save(folder, {n.partition(".")[2]: t for n, t in models.tensors(folder).items()})
    for merged in (tmp_path / "merged", tmp_path / "merged.gguf"):
        refold.convert(folder, merged, lora=tmp_path / "lora", dtype="f32")
    assert refold.diff(tmp_path / "merged", tmp_path / "merged.gguf").verdict == "identical"
    actual = tiny.load(name, tmp_path / "merged").state_dict()
    torch.testing.assert_close(actual, tuned.merge_and_unload().state_dict())


def test_a_mistral_that_llama_cpp_calls_mistral3_is_read(tmp_path):
    folder = tiny.save("mistral", tmp_path / "hf")
    config = models.config_of(folder)
    wrapper = config | {"architectures": ["Mistral3ForConditionalGeneration"]}
    (folder / "config.json").write_text(json.dumps(wrapper))
    theirs = llama_cpp.convert(folder, tmp_path / "theirs.gguf", pre="llama-bpe", raw_config=True)
    (folder / "config.json").write_text(json.dumps(config))
    assert llama_cpp.metadata(theirs)["general.architecture"][1] == "mistral3"
    assert refold.diff(folder, theirs).verdict == "identical"
