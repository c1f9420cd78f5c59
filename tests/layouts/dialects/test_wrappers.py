"""Language models inside multimodal ones."""

import pytest

import refold
from tests.support import cli, dialects
from tests.support.models import (
    SIZES,
    assert_same_bits,
    config_of,
    logits,
    save,
    tensors,
    torch,
    transformers,
)

TOWER = {"vision_tower.encoder.layers.0.self_attn.q_proj.weight": torch.ones(4, 4).bfloat16()}


def prefixed(state):
    return {f"language_model.{name}": tensor for name, tensor in state.items()}


def nested(state):
    return dialects.renamed(state, {"model.": "model.language_model."})


@pytest.mark.parametrize("wrap", [prefixed, nested])
def test_towers_pass_through_hf_and_need_a_word_elsewhere(tiny, tmp_path, wrap):
    stock = tiny("llama")
    state = wrap(tensors(stock)) | TOWER
    config = {"model_type": "llava", "text_config": config_of(stock), "vision_config": {}}
    source = save(tmp_path / "source", state, config)
    assert cli.run("inspect", source, "--json").json["family"] == "llama"

    refold.convert(source, tmp_path / "copy", max_shard_size="100KB")
    assert_same_bits(tensors(tmp_path / "copy"), state)
    assert config_of(tmp_path / "copy") == config

    with pytest.raises(refold.RefoldError, match="--text-only"):
        refold.convert(source, tmp_path / "meta", to="meta")
    report = refold.convert(source, tmp_path / "text", text_only=True)
    assert any("vision_tower" in step for step in report.lossy)
    assert torch.equal(logits(tmp_path / "text"), logits(stock))


@pytest.mark.parametrize("kind", ["llava", "gemma3"])
def test_the_language_model_of_transformers_own_wrappers(tmp_path, kind):
    vision = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    text = SIZES | {"head_dim": 24}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path / "source")
    refold.convert(tmp_path / "source", tmp_path / "text", text_only=True)
    torch.testing.assert_close(logits(tmp_path / "text"), logits(model))


def test_the_first_llava_has_no_prefix(tiny, tmp_path):
    projector = {"model.mm_projector.0.weight": torch.ones(96, 4).bfloat16()}
    config = config_of(tiny("llama")) | {
        "model_type": "llava",
        "architectures": ["LlavaLlamaForCausalLM"],
    }
    source = save(tmp_path / "source", tensors(tiny("llama")) | projector, config)
    refold.convert(source, tmp_path / "copy")
    assert_same_bits(tensors(tmp_path / "copy"), tensors(source))
    refold.convert(source, tmp_path / "text", text_only=True)
    assert torch.equal(logits(tmp_path / "text"), logits(tiny("llama")))


def test_a_dialect_inside_a_wrapper(tiny, tmp_path):
    inner = dialects.internlm2(tiny("llama"), tmp_path / "inner")
    config = {"model_type": "internvl_chat", "llm_config": config_of(inner)}
    source = save(tmp_path / "source", prefixed(tensors(inner)) | TOWER, config)
    with pytest.raises(refold.RefoldError, match="--text-only"):
        refold.convert(source, tmp_path / "text")
    refold.convert(source, tmp_path / "text", text_only=True)
    assert torch.equal(logits(tmp_path / "text"), logits(tiny("llama")))
    refold.convert(source, tmp_path / "copy", to="internlm2", max_shard_size="100KB")
    assert_same_bits(tensors(tmp_path / "copy"), tensors(source))
    assert config_of(tmp_path / "copy") == config


def test_a_decoder_saved_without_its_prefix(tiny, tmp_path):
    stock = tiny("llama", tie_word_embeddings=True)
    bare = dialects.renamed(tensors(stock), {"model.": ""})
    source = save(tmp_path / "source", bare, config_of(stock))
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text("{}")
    for _ in range(2):
        refold.convert(source, tmp_path / "copy", force=True)
    assert_same_bits(tensors(tmp_path / "copy"), bare)
    assert (tmp_path / "copy/1_Pooling/config.json").exists()
    refold.convert(source, tmp_path / "yi", to="yi")
    assert_same_bits(tensors(tmp_path / "yi"), tensors(dialects.yi(stock, tmp_path / "theirs")))


def test_a_wrapper_with_names_of_its_own_is_an_unknown_architecture(tiny, tmp_path):
    state = dialects.renamed(tensors(tiny("llama")), {"model.": "decoder."}) | TOWER
    config = {"model_type": "novel", "text_config": config_of(tiny("llama"))}
    report = refold.convert(save(tmp_path / "source", state, config), tmp_path / "copy")
    assert report.family is None
    assert_same_bits(tensors(tmp_path / "copy"), state)
    assert config_of(tmp_path / "copy") == config
