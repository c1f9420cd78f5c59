"""Each way in which PEFT trains added tokens, saved with its default settings."""

import pytest

import refold
from tests.support import adapters, models
from tests.support.adapters import train
from tests.support.models import torch

ENDS = ["embed_tokens", "lm_head"]
DEFAULTS = {"save_embedding_layers": "auto"}
WAYS = {
    "only resized": {},
    "both ends": {"modules_to_save": ENDS},
    "both ends, tied": {"modules_to_save": ENDS, "ensure_weight_tying": True},
    "embedding": {"modules_to_save": ENDS[:1]},
    "embedding, tied": {"modules_to_save": ENDS[:1], "ensure_weight_tying": True},
    "head": {"modules_to_save": ENDS[1:]},
    "factors on both": {"target_modules": ENDS},
    "factors on the embedding": {"target_modules": ENDS[:1]},
    "factors on the head": {"target_modules": ENDS[1:]},
}
TOKENS = [[1, 200, 17, 203, 5, 202, 93, 201]]


def grown(base):
    model = models.load(base)
    model.resize_token_embeddings(204)
    return model


def assert_merges(base, tuned, folder, tokens=TOKENS):
    report = refold.convert(base, folder / "out", lora=folder / "peft", verify=True)
    # Rows that were not saved had a little noise on their mean, which a norm magnifies.
    room = 0.01 if any("mean of the old" in line for line in report.warnings) else 1e-4
    ours, theirs = (models.logits(model, tokens) for model in (folder / "out", tuned))
    torch.testing.assert_close(ours, theirs, atol=room, rtol=1e-4)
    return report


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_grown_vocabulary_gives_the_logits_of_training(tiny, tmp_path, way, tied):
    base = tiny("llama", dtype="float32", tie_word_embeddings=tied)
    tuned = train(grown(base), tmp_path / "peft", save=DEFAULTS, **WAYS[way])
    assert_merges(base, tuned, tmp_path)
    config = models.config_of(tmp_path / "out")
    assert config["vocab_size"] == 204
    if way == "only resized" or way.endswith("tied"):
        assert config["tie_word_embeddings"] == tied


@pytest.mark.parametrize("family", ["phi", "olmo2"])
def test_an_end_that_peft_did_not_save_gets_the_rows_that_transformers_gave_it(
    tiny, tmp_path, family
):
    base = tiny(family, dtype="float32", tie_word_embeddings=False)
    tuned = train(grown(base), tmp_path / "peft", save=DEFAULTS, target_modules=ENDS[:1])
    assert not any("lm_head" in name for name in adapters.tensors(tmp_path / "peft"))
    assert any("mean of the old" in line for line in assert_merges(base, tuned, tmp_path).warnings)


def test_a_vocabulary_that_was_cut_to_the_tokenizer(tiny, tmp_path):
    base = tiny("llama", dtype="float32")
    model = models.load(base)
    model.resize_token_embeddings(190)
    tuned = train(model, tmp_path / "peft", save=DEFAULTS, target_modules=ENDS[:1])
    assert_merges(base, tuned, tmp_path, models.TOKENS)


def test_factors_of_a_vocabulary_that_was_not_saved(tiny, tmp_path):
    base = tiny("olmo2", dtype="float32", tie_word_embeddings=False)
    train(grown(base), tmp_path / "peft", target_modules=["lm_head"])
    with pytest.raises(refold.RefoldError, match="vocabulary of 204 tokens") as error:
        refold.convert(base, tmp_path / "out", lora=tmp_path / "peft")
    assert "another model" not in str(error.value)
