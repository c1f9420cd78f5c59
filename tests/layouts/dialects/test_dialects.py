"""Each dialect, from a fixture made without refold to the stock model's logits and back."""

import pytest

import refold
from tests.support import cli, dialects
from tests.support.models import assert_same_bits, config_of, load, logits, save, tensors, torch

THETA = {"rope_theta": 3000.0}
UNGROUPED = {"num_key_value_heads": 6}
PARTIAL = {"hidden_size": 264, "partial_rotary_factor": 0.69}  # 30 of 44 channels
CASES = [
    ("mistral", "mistral", THETA),
    ("yi", "llama", THETA),
    ("baichuan", "llama", UNGROUPED),
    ("internlm", "llama", {**THETA, **UNGROUPED, "attention_bias": True}),
    ("internlm", "llama", UNGROUPED),
    ("internlm2", "llama", THETA),
    ("internlm2", "llama", {"attention_bias": True, "tie_word_embeddings": True}),
    ("phi-msft", "phi", {}),
    ("mixformer", "phi", PARTIAL),
]


def fixture(layout, source, folder, **options):
    return getattr(dialects, layout.replace("-", "_"))(source, folder, **options)


@pytest.mark.parametrize(("layout", "family", "options"), CASES)
def test_a_dialect_converts_to_the_stock_model_and_back(tiny, tmp_path, layout, family, options):
    stock = tiny(family, **options)
    old = fixture(layout, stock, tmp_path / "old")
    summary = cli.run("inspect", old, "--json").json
    assert (summary["layout"], summary["family"]) == (layout, family)
    assert summary["evidence"]

    assert not refold.convert(old, tmp_path / "new").lossy
    assert_same_bits(tensors(tmp_path / "new"), tensors(stock))
    assert torch.equal(logits(tmp_path / "new"), logits(stock))
    assert "auto_map" not in config_of(tmp_path / "new")

    refold.convert(stock, tmp_path / "written", to=layout)
    assert_same_bits(tensors(tmp_path / "written"), tensors(old))
    refold.convert(tmp_path / "written", tmp_path / "again")
    assert torch.equal(logits(tmp_path / "again"), logits(stock))


def test_smollm_passes_through_every_dialect_that_can_express_it(smollm, tmp_path):
    source = smollm
    for layout in ("mistral", "yi", "internlm2", "hf"):
        refold.convert(source, tmp_path / layout, to=layout)
        source = tmp_path / layout
    assert_same_bits(tensors(source), tensors(smollm))
    assert torch.equal(logits(source), logits(smollm))
    for layout in ("baichuan", "internlm"):
        with pytest.raises(refold.RefoldError, match="num_key_value_heads is 3 and would be 9"):
            refold.convert(smollm, tmp_path / layout, to=layout)


def test_baichuan_2_gets_its_head_normalised(tiny, tmp_path):
    stock = tiny("llama", **UNGROUPED, dtype="float32", vocab_size=125696, hidden_size=48)
    old = dialects.baichuan(stock, tmp_path / "old")
    report = refold.convert(old, tmp_path / "new")
    assert any("head" in step for step in report.lossy)
    model = load(stock)
    model.lm_head.weight.data = torch.nn.functional.normalize(model.lm_head.weight.data)
    torch.testing.assert_close(logits(tmp_path / "new"), logits(model))

    assert not refold.convert(old, tmp_path / "copy", to="baichuan").lossy
    assert_same_bits(tensors(tmp_path / "copy"), tensors(old))
    refold.convert(old, tmp_path / "first", set={"normalize_head": False})
    assert_same_bits(tensors(tmp_path / "first"), tensors(stock))


def test_a_baichuan_whose_vocabulary_shows_no_generation_is_refused(tiny, tmp_path):
    stock = tiny("llama", **UNGROUPED, dtype="float32", vocab_size=70000, hidden_size=48)
    old = dialects.baichuan(stock, tmp_path / "old")
    with pytest.raises(refold.RefoldError, match="--set normalize_head"):
        refold.convert(old, tmp_path / "new")
    refold.convert(old, tmp_path / "new", set={"normalize_head": False})
    assert_same_bits(tensors(tmp_path / "new"), tensors(stock))
    refold.convert(stock, tmp_path / "ours", to="baichuan", verify=True)
    assert refold.convert(tmp_path / "ours", tmp_path / "back", verify=True).verified == "identical"
    small = dialects.baichuan(tiny("llama", **UNGROUPED), tmp_path / "small")
    assert refold.convert(small, tmp_path / "guessed").caveats == ["normalize_head"]


def test_baichuan_13b_is_refused_as_a_llama(tiny, tmp_path):
    old = dialects.baichuan(tiny("llama", **UNGROUPED, num_hidden_layers=40), tmp_path / "old")
    with pytest.raises(refold.RefoldError, match="ALiBi"):
        refold.convert(old, tmp_path / "new")
    with pytest.raises(refold.RefoldError, match="cannot hold"):
        refold.convert(old, tmp_path / "new", to="meta")
    refold.convert(old, tmp_path / "copy", to="baichuan", max_shard_size="1MB")
    assert_same_bits(tensors(tmp_path / "copy"), tensors(old))


@pytest.mark.parametrize("options", [{}, UNGROUPED, {"tie_word_embeddings": True}])
def test_smoothquant_gives_the_logits_up_to_int8_error(tiny, tmp_path, options):
    stock = tiny("llama", **THETA, **options)
    export = dialects.smoothquant(stock, tmp_path / "export")
    refold.convert(export, tmp_path / "new", dtype="f32")
    expected = logits(stock)
    assert (logits(tmp_path / "new") - expected).norm() < 0.04 * expected.norm()
    down = "model.layers.1.mlp.down_proj.weight"
    torch.testing.assert_close(
        tensors(tmp_path / "new")[down], tensors(stock)[down].float(), atol=0.006, rtol=0
    )


def test_smoothquant_refusals(tiny, tmp_path):
    export = dialects.smoothquant(tiny("llama"), tmp_path / "export", ranks=2)
    with pytest.raises(refold.RefoldError, match="tensor_parallelism = 2"):
        refold.convert(export, tmp_path / "new")
    with pytest.raises(refold.RefoldError, match="does not write"):
        refold.convert(tiny("llama"), tmp_path / "new", to="smoothquant")


@pytest.mark.parametrize(
    ("family", "options", "layout", "cause"),
    [
        ("mistral", {}, "yi", "sliding_window is 5"),
        ("mistral", {"sliding_window": None}, "internlm2", "head_dim is 24"),
        ("llama", {"attention_bias": True}, "mistral", "no place for the k bias"),
        ("llama", {"hidden_act": "gelu"}, "meta", "hidden_act"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "meta", "rope_scaling"),
        ("qwen2", {}, "internlm2", "cannot hold a qwen2"),
        ("gemma", {}, "meta", "cannot hold a gemma"),
        ("phi", {"qk_layernorm": True}, "mixformer", "no place for the k_norm"),
        ("phi", THETA, "phi-msft", "rope_theta is 3000"),
        ("phi3", {"partial_rotary_factor": 0.5}, "mistral", "part of a head"),
    ],
)
def test_a_dialect_refuses_what_it_cannot_express(tiny, tmp_path, family, options, layout, cause):
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(tiny(family, **options), tmp_path / "out", to=layout)


def test_phi3_is_a_llama_when_its_maths_are(tiny, tmp_path):
    refold.convert(tiny("phi3"), tmp_path / "yi", to="yi")
    refold.convert(tmp_path / "yi", tmp_path / "llama")
    assert config_of(tmp_path / "llama")["model_type"] == "llama"
    torch.testing.assert_close(logits(tmp_path / "llama"), logits(tiny("phi3")))


def test_older_spellings_of_phi(tiny, tmp_path):
    stock = tiny("phi", **UNGROUPED)
    early = dialects.mixformer(stock, tmp_path / "early")
    save(early, dialects.renamed(tensors(early), {"fc1": "fc_in", "fc2": "fc_out"}))
    per_head = dialects.fused(tensors(stock), "self_attn.query_key_value", groups=6)
    for old in (early, save(tmp_path / "port", per_head, config_of(stock))):
        refold.convert(old, tmp_path / "new", force=True)
        assert_same_bits(tensors(tmp_path / "new"), tensors(stock))


def test_a_relabelled_dialect_is_found_by_its_names(tiny, tmp_path):
    old = dialects.internlm2(tiny("llama"), tmp_path / "old")
    save(old, tensors(old), config_of(old) | {"model_type": "llama"})
    summary = cli.run("inspect", old, "--json").json
    assert (summary["layout"], "wqkv" in summary["evidence"]) == ("internlm2", True)


@pytest.mark.parametrize("window", ["5", [5, 5]])
def test_mistral_spells_its_window_in_several_ways(tiny, tmp_path, window):
    old = dialects.mistral(
        tiny("mistral"), tmp_path / "old", sliding_window=window, rope_theta=None
    )
    with pytest.raises(refold.RefoldError, match=r"do not state rope_theta.*--set rope_theta"):
        refold.convert(old, tmp_path / "new")
    refold.convert(old, tmp_path / "new", set={"rope_theta": 10000.0})
    assert torch.equal(logits(tmp_path / "new"), logits(tiny("mistral")))


def test_a_folder_with_native_and_hf_weights_uses_one_set(tiny, tmp_path):
    both = dialects.mistral(tiny("mistral"), tmp_path / "both")
    save(both, tensors(tiny("mistral")), config_of(tiny("mistral")))
    report = refold.convert(both, tmp_path / "a")
    assert report.from_layout == "hf"
    assert any("not consolidated.safetensors" in warning for warning in report.warnings)
    assert (
        refold.convert(both / "consolidated.safetensors", tmp_path / "b").from_layout == "mistral"
    )
    refold.convert(both, tmp_path / "c", from_="mistral")
    for name in "abc":
        assert_same_bits(tensors(tmp_path / name), tensors(tiny("mistral")))
