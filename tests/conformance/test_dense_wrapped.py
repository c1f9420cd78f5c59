"""Language models that transformers has only beside a tower, which a GGUF of refold's lacks."""

import pytest

import refold
from tests.conformance import checks, tiny, wrapped
from tests.gguf import home_made
from tests.support import llama_cpp, models
from tests.support.models import transformers


def _saved(folder, model):
    tiny.randomized(model).save_pretrained(folder)
    home_made.save_bpe(folder)
    return folder


def save_chameleon(folder, **changes):
    """llama.cpp masks the logits of the tokens from 4 to 8195, which are images."""
    coder = {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1}
    coder |= {"latent_channels": 8, "embed_dim": 8, "num_embeddings": 16}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 8400}
    config = tiny.config_of(
        "chameleon", vq_config=coder, vocabulary_map={"<image>": 8399}, **sizes, **changes
    )
    return _saved(folder, transformers.ChameleonForConditionalGeneration(config))


def save_muse_glimmer(folder):
    facts = {"qk_scale_factor": 1.7, "output_multiplier": 0.6, "final_logit_softcapping": 4.0}
    rope = {"rope_type": "default", "rope_theta": 300.0}
    text = tiny.config_of("muse_glimmer_text", num_hidden_layers=5, rope_parameters=rope, **facts)
    vision = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "patch_size": 2}
    config = transformers.MuseGlimmerConfig(
        text_config=text.to_dict(),
        vision_config=vision | {"num_attention_heads": 2},
        out_hidden_size=128,
        projector_hidden_size=24,
    )
    return _saved(folder, transformers.MuseGlimmerForConditionalGeneration(config))


@pytest.mark.parametrize("swin_norm", [False, True])
def test_llama_cpp_computes_chameleons_logits_of_text_or_refold_warns(tmp_path, swin_norm):
    folder = save_chameleon(tmp_path / "hf", swin_norm=swin_norm)
    report = refold.convert(folder, tmp_path / "f32.gguf", dtype="f32", text_only=True)
    ids, actual = llama_cpp.logits(tmp_path / "f32.gguf", tiny.PROMPT)
    expected = models.logits(wrapped.load(folder), [ids])[0]
    assert (tiny.error(actual[:, 8196:], expected[:, 8196:]) > checks.BOUND) == swin_norm
    assert any("swin_norm" in text for text in report.warnings) == swin_norm


@pytest.mark.parametrize("save", [save_chameleon, save_muse_glimmer])
def test_it_is_copied_whole_and_leaves_a_gguf_only_with_its_tower(tmp_path, save):
    folder, path = save(tmp_path / "hf"), tmp_path / "model.gguf"
    assert refold.convert(folder, tmp_path / "copy", max_shard_size="1MB").warnings == []
    models.assert_same_bits(models.tensors(tmp_path / "copy"), models.tensors(folder))
    with pytest.raises(refold.RefoldError, match="--text-only"):
        refold.convert(folder, path)
    refold.convert(folder, path, text_only=True, verify=True)
    refold.convert(path, tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == path.read_bytes()
    with pytest.raises(refold.RefoldError, match="without its towers"):
        refold.convert(path, tmp_path / "back")
