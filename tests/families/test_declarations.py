"""Each family through `hf`, judged by transformers."""

import pytest

import refold
from tests.support import cli
from tests.support.models import (
    FAMILIES,
    assert_same_bits,
    config_of,
    logits,
    make_tiny,
    save,
    tensors,
    torch,
)

VARIANTS = [
    *((family, {}) for family in FAMILIES),
    ("cohere", {"use_qk_norm": True}),
    ("phi", {"qk_layernorm": True}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("qwen3_moe", {"mlp_only_layers": [0]}),
]


@pytest.mark.parametrize(("family", "options"), VARIANTS)
def test_a_family_is_recognised_and_resharded_bit_for_bit(tiny, tmp_path, family, options):
    source = tiny(family, **options)
    summary = cli.run("inspect", source, "--json").json
    assert (summary["layout"], summary["family"]) == ("hf", family)
    assert summary["parameters"] == sum(t.numel() for t in tensors(source).values())
    refold.convert(source, tmp_path / "out", max_shard_size="100KB")
    assert_same_bits(tensors(tmp_path / "out"), tensors(source))
    assert config_of(tmp_path / "out") == config_of(source)
    assert torch.equal(logits(tmp_path / "out"), logits(source))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_fuse_and_split_as_transformers_does(tiny, tmp_path, family):
    split = tiny(family)
    make_tiny(family).save_pretrained(tmp_path / "theirs", save_original_format=False)
    refold.convert(split, tmp_path / "fused", experts="fused")
    assert_same_bits(tensors(tmp_path / "fused"), tensors(tmp_path / "theirs"))
    assert torch.equal(logits(tmp_path / "fused"), logits(split))
    refold.convert(tmp_path / "theirs", tmp_path / "split")
    assert_same_bits(tensors(tmp_path / "split"), tensors(split))


def test_other_maths_under_llamas_names_is_an_unknown_architecture(tiny, tmp_path):
    config = config_of(tiny("llama")) | {"model_type": "basalt", "logits_scaling": 8}
    source = save(tmp_path / "basalt", tensors(tiny("llama")), config)
    assert cli.run("inspect", source, "--json").json["family"] is None
    with pytest.raises(refold.RefoldError, match="does not know the architecture 'basalt'"):
        refold.convert(source, tmp_path / "meta", to="meta")
    refold.convert(source, tmp_path / "out", max_shard_size="50KB")
    assert_same_bits(tensors(tmp_path / "out"), tensors(source))
    assert config_of(tmp_path / "out") == config
