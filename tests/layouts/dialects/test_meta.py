"""`meta`, against files made with torch and against Meta's own model code."""

import json

import pytest

import refold
from refold.spellings.dialects.consolidated import META
from tests.layouts.dialects import meta_code
from tests.support import cli, dialects
from tests.support.models import assert_same_bits, config_of, logits, save, tensors, torch

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
SCALED = {"rope_theta": 500000.0, "rope_scaling": LLAMA3_ROPE, "max_position_embeddings": 131072}


def rank_files(folder):
    return [torch.load(file, weights_only=True) for file in sorted(folder.glob("*.pth"))]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("options", [{}, {"tie_word_embeddings": True}, {"head_dim": 24}])
def test_ranks_are_joined_and_cut_as_in_metas_files(tiny, tmp_path, axis, options):
    stock = tiny("llama", **options)
    old = dialects.meta(stock, tmp_path / "old", ranks=2, embedding_axis=axis, vocab_size=-1)
    refold.convert(old / "consolidated.01.pth", tmp_path / "new")
    assert_same_bits(tensors(tmp_path / "new"), tensors(stock))
    assert torch.equal(logits(tmp_path / "new"), logits(stock))

    settings = {"set": {"embedding_shard_axis": axis}, "accept": "head_dim"}
    report = refold.convert(stock, tmp_path / "ours", to="meta", tp=2, **settings)
    assert report.accepted == [*options.keys() & {"head_dim"}]
    for ours, theirs in zip(rank_files(tmp_path / "ours"), rank_files(old), strict=True):
        assert_same_bits(ours, theirs)
    refold.convert(tmp_path / "ours", tmp_path / "back")
    assert torch.equal(logits(tmp_path / "back"), logits(stock))


def test_smollm_goes_to_three_ranks_and_back(smollm, tmp_path):
    refold.convert(smollm, tmp_path / "meta", to="meta", tp=3)
    refold.convert(tmp_path / "meta", tmp_path / "back")
    assert_same_bits(tensors(tmp_path / "back"), tensors(smollm))
    assert torch.equal(logits(tmp_path / "back"), logits(smollm))
    assert (tmp_path / "back/tokenizer.json").read_bytes() == (
        smollm / "tokenizer.json"
    ).read_bytes()


def test_metas_own_code_agrees(tiny, smollm, tmp_path):
    for stock in (tiny("llama", **SCALED), smollm):
        refold.convert(stock, tmp_path / "meta", to="meta", force=True)
        theirs = meta_code.logits(tmp_path / "meta")
        torch.testing.assert_close(theirs, logits(stock), atol=1e-3, rtol=1e-4)


def test_the_rope_factor_is_inferred_reported_and_settable(tiny, tmp_path):
    stock = tiny("llama", **SCALED | {"rope_scaling": LLAMA3_ROPE | {"factor": 32.0}})
    written = refold.convert(stock, tmp_path / "meta", to="meta", accept="rope_scaling")
    assert written.accepted == ["rope_scaling"]
    guessed = refold.convert(tmp_path / "meta", tmp_path / "guessed")
    assert any("rope_scaling.factor=8.0" in warning for warning in guessed.warnings)
    for way in ({"set": ["rope_scaling.factor=32.0"]}, {"base": stock}):
        refold.convert(tmp_path / "meta", tmp_path / "told", force=True, **way)
        assert config_of(tmp_path / "told")["rope_scaling"] == LLAMA3_ROPE | {"factor": 32.0}
        assert torch.equal(logits(tmp_path / "told"), logits(stock))


def test_both_spellings_of_the_rope_config_give_the_same_params(tiny, tmp_path):
    new = tiny("llama", **SCALED)
    config = {key: value for key, value in config_of(new).items() if key != "rope_parameters"}
    old = save(tmp_path / "old", tensors(new), config | SCALED)
    for source in (new, old):
        report = refold.convert(source, tmp_path / "meta", to="meta", force=True)
        params = config_of(tmp_path / "meta", "params.json")
        assert (params["rope_theta"], params["use_scaled_rope"]) == (500000, True)
        assert any("no tokenizer" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("params", "size", "factor"),
    [
        ({"dim": 4096, "n_layers": 32}, 11008, 8),
        ({"dim": 8192, "n_layers": 80, "ffn_dim_multiplier": 1.3, "multiple_of": 4096}, 28672, 8),
        ({"dim": 2048, "n_layers": 16, "ffn_dim_multiplier": 1.5}, 8192, 32),
        ({"dim": 3072, "n_layers": 28, "ffn_dim_multiplier": 1.0}, 8192, 32),
    ],
)
def test_the_sizes_of_released_models(params, size, factor):
    stated, guesses = META.read_config(params | {"n_heads": 32, "use_scaled_rope": True}, [], "")
    assert (stated["intermediate_size"], guesses["rope_scaling.factor"]) == (size, factor)


def test_a_real_checkpoint_without_params_takes_its_config_from_base(real, tmp_path):
    file = real / "binary/torch-torchtune/tiny_fair_checkpoint.pt"
    state = torch.load(file, weights_only=True)
    vocabulary, hidden = state["tok_embeddings.weight"].shape
    base = tmp_path / "base"
    base.mkdir()
    sizes = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": len(state["layers.0.feed_forward.w1.weight"]),
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4 * len(state["layers.0.attention.wk.weight"]) // hidden,
    }
    (base / "config.json").write_text(json.dumps(sizes))
    refold.convert(file, tmp_path / "hf", from_="meta", base=base)
    query = tensors(tmp_path / "hf")["model.layers.1.self_attn.q_proj.weight"]
    assert torch.equal(
        dialects.interleaved(query, hidden // 4), state["layers.1.attention.wq.weight"]
    )


def test_bad_ranks_are_refused(tiny, tmp_path):
    def refusal(source, *flags):
        result = cli.run("convert", source, tmp_path / "out", *flags)
        assert (result.status, (tmp_path / "out").exists()) == (2, False)
        return result.stderr

    assert "2 key/value heads" in refusal(tiny("llama"), "--to", "meta", "--tp", "4")
    old = dialects.meta(tiny("llama"), tmp_path / "old", ranks=2)
    second = torch.load(old / "consolidated.01.pth")
    second["norm.weight"][3] += 1
    torch.save(second, old / "consolidated.01.pth")
    assert "final_norm" in refusal(old)
    (old / "consolidated.01.pth").rename(old / "consolidated.02.pth")
    assert "consolidated.01.pth is missing" in refusal(old)
    (old / "consolidated.02.pth").unlink()
    assert "the config implies" in refusal(old)
