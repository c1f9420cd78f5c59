"""Other sources, older files, changed copies, and what llama.cpp cannot run."""

import shutil

import numpy as np
import pytest

import refold
from tests.layouts.gguf import home_made
from tests.layouts.gguf.home_made import gguf, rewrite
from tests.layouts.gguf.test_families import LLAMA_3, LONG_ROPE, PROMPT, YARN
from tests.support import cli, llama_cpp, models, oracles


def as_gguf(folder, tmp_path, **options):
    refold.convert(folder, tmp_path / "model.gguf", **options)
    return tmp_path / "model.gguf"


def stored(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def assert_comes_back_as(path, folder):
    refold.convert(path, path.with_name("back"))
    models.torch.testing.assert_close(models.logits(path.with_name("back")), models.logits(folder))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"to": "meta", "tp": 2}),
        ("llama", {"to": "internlm2"}),
        ("qwen3", {"to": "megatron", "tp": 2}),
        ("gpt_oss", {"experts": "split"}),
        ("mixtral", {"experts": "fused"}),
    ],
)
def test_any_source_layout_gives_the_same_tensors(tiny, tmp_path, family, options):
    refold.convert(tiny(family), tmp_path / "other", **options)
    refold.convert(tmp_path / "other", tmp_path / "other.gguf")
    llama_cpp.assert_same_tensors(tmp_path / "other.gguf", as_gguf(tiny(family), tmp_path))


def test_a_real_file_gives_a_folder_that_computes_what_llama_cpp_does(real, tmp_path):
    source = real / "binary/gguf-llama-2-tiny-random/llama-2-tiny-random.gguf"
    refold.convert(source, tmp_path / "hf")
    refold.convert(source, tmp_path / "f32.gguf", dtype="f32")
    ids, expected = llama_cpp.logits(tmp_path / "f32.gguf", PROMPT)
    assert (
        models.transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(PROMPT).input_ids == ids
    )
    np.testing.assert_allclose(models.logits(tmp_path / "hf", [ids])[0], expected, atol=1e-4)


def test_unknown_tensors_and_keys_stay_in_a_gguf_and_stop_other_layouts(tiny, tmp_path):
    extra = {"blk.0.novel.scale": np.arange(5, dtype=np.float32)}
    source = rewrite(as_gguf(tiny("llama"), tmp_path), tmp_path / "a.gguf", {"x.y": [1, 2]}, extra)
    refold.convert(source, tmp_path / "q8.gguf", quant="q8_0")
    changed = {"general.file_type": (["UINT32"], 7)}
    assert llama_cpp.metadata(tmp_path / "q8.gguf") == llama_cpp.metadata(source) | changed
    assert list(stored(tmp_path / "q8.gguf")) == list(stored(source))
    np.testing.assert_array_equal(stored(tmp_path / "q8.gguf")["blk.0.novel.scale"], range(5))
    with pytest.raises(refold.RefoldError, match=r"blk\.0\.novel\.scale.* no place"):
        refold.convert(source, tmp_path / "hf")


def test_requantizing_is_reported_and_equals_llama_quantizes(tiny, tmp_path):
    source = as_gguf(tiny("llama"), tmp_path, quant="q8_0")
    report = refold.convert(source, tmp_path / "ours.gguf", quant="q4_0")
    assert any("Requantized Q8_0 to Q4_0" in step for step in report.lossy)
    theirs = llama_cpp.quantize(source, tmp_path / "theirs.gguf", "q4_0", "--allow-requantize")
    llama_cpp.assert_same_tensors(tmp_path / "ours.gguf", theirs)


def test_gemmas_norms_survive_a_copy_even_where_the_offset_would_round(tiny, tmp_path):
    norm = {"output_norm.weight": np.full(96, 1e-9, np.float32)}
    source = rewrite(as_gguf(tiny("gemma"), tmp_path), tmp_path / "a.gguf", tensors=norm)
    refold.convert(source, tmp_path / "b.gguf")
    assert (tmp_path / "b.gguf").read_bytes() == source.read_bytes()


def test_set_changes_a_copy_under_either_kind_of_name(tiny, tmp_path):
    source = as_gguf(tiny("llama", rope_parameters=LLAMA_3), tmp_path)
    linear = {"rope_scaling": {"rope_type": "linear", "factor": 2}, "general.name": 7}
    linear["eos_token_id"] = 9
    report = refold.convert(source, tmp_path / "b.gguf", set=linear | {"llama.context_length": 99})
    assert not report.warnings
    metadata = llama_cpp.metadata(tmp_path / "b.gguf")
    assert metadata["llama.rope.scaling.factor"] == (["FLOAT32"], 2)
    assert metadata["llama.context_length"] == (["UINT32"], 99)
    assert metadata["tokenizer.ggml.eos_token_id"] == (["UINT32"], 9)
    assert metadata["general.name"] == (["STRING"], "7")
    assert stored(source).keys() - stored(tmp_path / "b.gguf").keys() == {"rope_freqs.weight"}


def test_older_files_with_split_experts_are_read(tiny, tmp_path):
    path = as_gguf(tiny("mixtral"), tmp_path, dtype="f32")
    stacks = {name: values for name, values in stored(path).items() if "_exps" in name}
    split = {
        name.replace("_exps", f".{number}"): one
        for name, values in stacks.items()
        for number, one in enumerate(values)
    }
    older = rewrite(path, tmp_path / "older.gguf", tensors=dict.fromkeys(stacks) | split)
    assert_comes_back_as(older, tiny("mixtral"))


def test_older_phi_files_with_fused_attention_are_read(tiny, tmp_path):
    folder = shutil.copytree(tiny("phi", vocab_size=600), tmp_path / "hf")
    home_made.save_bpe(folder)
    path = as_gguf(folder, tmp_path, dtype="f32")
    tensors, changes = stored(path), {}
    for name in (name for name in tensors if ".attn_q." in name):
        parts = [name.replace("_q.", f"_{letter}.") for letter in "qkv"]
        changes |= dict.fromkeys(parts)
        changes[name.replace("_q.", "_qkv.")] = np.concatenate([tensors[part] for part in parts])
    older = rewrite(path, tmp_path / "older.gguf", tensors=changes)
    ids, expected = llama_cpp.logits(older, PROMPT)
    refold.convert(older, tmp_path / "back")
    np.testing.assert_allclose(models.logits(tmp_path / "back", [ids])[0], expected, atol=0.01)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 32}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
        (
            "llama",
            {
                "head_dim": 24,
                "rope_parameters": LONG_ROPE | {"original_max_position_embeddings": 128},
            },
        ),
        (
            "gemma2",
            {"num_hidden_layers": 3, "layer_types": [*["sliding_attention"] * 2, "full_attention"]},
        ),
        ("gemma3_text", {"layer_types": (["sliding_attention", "full_attention"] * 4)[:7]}),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
        ("phi", {"tie_word_embeddings": True}),
    ],
)
def test_unusual_configs_mean_the_same_to_llama_cpp_and_come_back(tiny, tmp_path, family, config):
    folder = shutil.copytree(tiny(family, vocab_size=600, **config), tmp_path / "hf")
    home_made.save_bpe(folder)
    path = as_gguf(folder, tmp_path, dtype="f32")
    if "long_factor" not in config.get("rope_parameters", ()):  # llama.cpp picks by its own context
        ids, actual = llama_cpp.logits(path, PROMPT)
        np.testing.assert_allclose(actual, models.logits(folder, [ids])[0], atol=0.02)
    assert refold.diff(folder, path).config == []
    # Without refold's own key, it must still be the same model.
    assert_comes_back_as(rewrite(path, tmp_path / "bare.gguf", {"refold.config": None}), folder)


@pytest.mark.parametrize(("size", "factor"), [(128, 8.0), (128, 32.0), (64, 32.0)])
def test_the_rope_factors_of_llama_3s_releases_are_the_converters(tiny, tmp_path, size, factor):
    made = tiny(
        "llama", vocab_size=600, head_dim=size, rope_parameters=LLAMA_3 | {"factor": factor}
    )
    folder = shutil.copytree(made, tmp_path / "hf")
    home_made.save_bpe(folder)
    theirs = llama_cpp.convert(folder, tmp_path / "theirs.gguf", pre="llama-bpe")
    llama_cpp.assert_same_tensors(as_gguf(folder, tmp_path), theirs)


WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("family", "config", "mended", "accepted"),
    [
        ("mistral", {}, ["sliding_window"], []),
        ("qwen2", WINDOWED, ["sliding_window"], []),
        ("qwen3_moe", {"norm_topk_prob": False}, [], ["norm_topk_prob"]),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, [], []),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 4}}, [], []),
        ("cohere", {"use_qk_norm": True}, [], ["use_qk_norm"]),
    ],
)
def test_what_llama_cpp_ignores_still_comes_back(tiny, tmp_path, family, config, mended, accepted):
    folder = tiny(family, **config)
    report = refold.convert(folder, tmp_path / "model.gguf", accept=accepted)
    assert (report.mended, report.accepted) == (mended, accepted)
    assert_comes_back_as(tmp_path / "model.gguf", folder)
    assert models.config_of(tmp_path / "back")["model_type"] == family


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("gemma", {"tie_word_embeddings": False}, "always uses the embedding"),
        ("qwen3", {"attention_bias": True}, "no bias on o"),
        ("qwen2", {"head_dim": 24}, "add up to the hidden size"),
        ("qwen2", {"rope_parameters": LLAMA_3}, "no llama3 rope scaling"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "no place for the down weight"),
        ("phi", {"qk_layernorm": True}, "k_norm"),
        ("gpt_oss", {"swiglu_limit": 3.0}, "swiglu_limit"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused(tiny, tmp_path, family, config, cause):
    with pytest.raises(refold.RefoldError, match=cause):
        as_gguf(tiny(family, **config), tmp_path)


def test_baichuan_13b_keeps_its_alibi_only_at_its_own_depth(tiny, tmp_path):
    alibi = {"model_type": "baichuan-alibi"}
    with pytest.raises(refold.RefoldError, match="of 2 layers"):
        as_gguf(tiny("llama"), tmp_path, set=alibi)
    sizes = {"num_hidden_layers": 40, "num_key_value_heads": 6, "vocab_size": 600}
    folder = shutil.copytree(tiny("llama", **sizes), tmp_path / "hf")
    home_made.save_sentencepiece(folder)
    path = as_gguf(folder, tmp_path, set=alibi)
    assert np.isfinite(llama_cpp.logits(path, PROMPT)[1]).all()
    assert cli.run("inspect", path, "--json").json["family"] == "baichuan-alibi"


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"llama.block_count": None}, {}, r"lacks llama\.block_count"),
        ({"llama.block_count": 2**31 - 1}, {}, "num_hidden_layers"),
        ({"llama.attention.head_count": "six"}, {}, "cannot be right"),
        ({"llama.rope.dimension_count": 8}, {}, "rotates 8"),
        ({"llama.feed_forward_length": 161}, {}, "config implies"),
        ({"refold.config": "{"}, {}, "not valid JSON"),
        ({}, {"blk.1.attn_v.weight": None}, r"lacks blk\.1\.attn_v\.weight"),
        ({}, {"rope_freqs.weight": np.ones(3, np.float32)}, "8 values"),
        ({}, {"rope_freqs.weight": np.zeros(8, np.float32)}, "not a positive number"),
    ],
)
def test_keys_that_do_not_fit_the_tensors_are_named(tiny, tmp_path, keys, tensors, cause):
    path = rewrite(as_gguf(tiny("llama"), tmp_path), tmp_path / "bad.gguf", keys, tensors)
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(path, tmp_path / "hf")


def test_a_gguf_beside_its_source_does_not_hide_it(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "hf")
    refold.convert(folder, tmp_path / "out", to="gguf")
    shutil.copy(tmp_path / "out/model.gguf", folder)
    assert cli.run("inspect", folder, "--json").json["layout"] == "hf"
    assert cli.run("inspect", tmp_path / "out", "--json").json["layout"] == "gguf"
    assert cli.run("inspect", folder, "--from", "gguf", "--json").json["layout"] == "gguf"


def test_a_nan_is_an_error_that_names_the_tensor(tiny, tmp_path):
    state = models.tensors(tiny("llama"))
    state["model.layers.1.mlp.up_proj.weight"][7, 3] = oracles.module("torch").nan
    folder = models.save(tmp_path / "hf", state, models.config_of(tiny("llama")))
    with pytest.raises(refold.RefoldError, match=r"blk\.1\.ffn_up\.weight.*NaN"):
        as_gguf(folder, tmp_path, quant="q8_0")
    assert not (tmp_path / "model.gguf").exists()
