"""Each way in which PEFT trains added tokens, saved with its default settings."""

import shutil

import pytest

import refold
from tests.layouts.gguf import home_made
from tests.support import adapters, models
from tests.support.adapters import peft, train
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
NEW = [203, 200, 17, 202, 201]
ROWS = {
    "a list": {"trainable_token_indices": NEW},
    "each end its own": {"trainable_token_indices": {"embed_tokens": NEW, "lm_head": [201, 5]}},
    "the same for both": {"trainable_token_indices": dict.fromkeys(ENDS, NEW)},
    "only the head": {"trainable_token_indices": {"lm_head": NEW}},
    "and a whole head": {"trainable_token_indices": NEW, "modules_to_save": ["lm_head"]},
    "and factors on the head": {"trainable_token_indices": NEW, "target_modules": ["lm_head"]},
}
TOKENS = [[1, 200, 17, 203, 5, 202, 93, 201]]


def grown(base):
    model = models.load(base)
    torch.manual_seed(0)
    model.resize_token_embeddings(204)
    return model


def assert_merges(base, tuned, folder, tokens=TOKENS):
    report = refold.convert(base, folder / "out", lora=folder / "peft", verify=True)
    # Rows that were not saved had a little noise on their mean, which a norm magnifies.
    room = 0.01 if "new_tokens" in report.caveats else 1e-4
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
    assert assert_merges(base, tuned, tmp_path).caveats == ["new_tokens"]


def test_new_tokens_without_their_tokenizer_are_refused(tiny, tmp_path):
    base = shutil.copytree(tiny("llama", dtype="float32", vocab_size=600), tmp_path / "base")
    home_made.save_bpe(base)
    tokenizer, model = models.transformers.AutoTokenizer.from_pretrained(base), models.load(base)
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer))
    train(model, tmp_path / "peft", modules_to_save=ENDS)
    with pytest.raises(refold.RefoldError, match=r"(?s)beside the adapter.*--accept tokenizer"):
        refold.convert(base, tmp_path / "out", lora=tmp_path / "peft")
    tokenizer.save_pretrained(tmp_path / "peft")
    refold.convert(base, tmp_path / "out", lora=tmp_path / "peft")
    merged = models.transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert merged("a<new>").input_ids == tokenizer("a<new>").input_ids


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


@pytest.mark.parametrize("resized", [False, True])
@pytest.mark.parametrize(
    ("way", "tied"),
    # PEFT cannot run trained rows that are tied to a head of its own.
    [(way, tied) for way in ROWS for tied in (False, True) if not tied or "whole" not in way],
)
def test_trained_rows_give_the_logits_of_training(tiny, tmp_path, way, tied, resized):
    size = 200 if resized else 204
    base = tiny("llama", dtype="float32", tie_word_embeddings=tied, vocab_size=size)
    tuned = train(grown(base), tmp_path / "peft", save=DEFAULTS, **ROWS[way])
    assert_merges(base, tuned, tmp_path)
    if way == "a list":
        assert models.config_of(tmp_path / "out")["tie_word_embeddings"] == tied


@pytest.mark.parametrize("family", ["gemma2", "olmo2"])
def test_rows_beyond_a_vocabulary_that_was_not_saved(tiny, tmp_path, family):
    """PEFT saves no embedding when it cannot reach the base's config."""
    base = tiny(family, dtype="float32", tie_word_embeddings=True)
    tuned = train(grown(base), tmp_path / "peft", **ROWS["a list"])
    assert not any("mean" in line for line in assert_merges(base, tuned, tmp_path).warnings)


def train_tokens_alone(model, folder):
    tuned = peft.get_peft_model(model, peft.TrainableTokensConfig(token_indices=NEW))
    for parameter in (p for p in tuned.parameters() if p.requires_grad):
        parameter.data += torch.randn(parameter.shape) * 0.05
    tuned.save_pretrained(folder)
    return tuned.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
def test_tokens_that_were_trained_without_lora(tiny, tmp_path, tied):
    base = tiny("llama", dtype="float32", tie_word_embeddings=tied)
    tuned = train_tokens_alone(grown(base), tmp_path / "peft")
    assert_merges(base, tuned, tmp_path)
    refold.convert(tmp_path / "peft", tmp_path / "copy", base=base, verify=True)
    copy = adapters.loaded(grown(base), tmp_path / "copy")
    adapters.assert_same_logits(*(models.logits(model, TOKENS) for model in (copy, tuned)))


@pytest.mark.parametrize("way", ["a list", "each end its own"])
def test_trained_rows_are_copied_compared_and_never_dropped(tiny, tmp_path, way):
    base, source = tiny("llama", dtype="float32", vocab_size=204), tmp_path / "peft"
    tuned = train(base, source, **ROWS[way])
    refold.convert(source, tmp_path / "copy", base=base, verify=True)
    models.assert_same_bits(adapters.tensors(tmp_path / "copy"), adapters.tensors(source))
    copy = adapters.loaded(base, tmp_path / "copy")
    adapters.assert_same_logits(*(models.logits(model, TOKENS) for model in (copy, tuned)))
    if way == "a list":
        other = adapters.edited(source, tmp_path / "other", trainable_token_indices=NEW[::-1])
        assert refold.diff(source, other).verdict == "different"
    with pytest.raises(refold.RefoldError, match="cannot hold trained tokens"):
        refold.convert(source, tmp_path / "adapter.gguf", base=base)


def test_rows_replace_what_an_earlier_adapter_did(tiny, tmp_path):
    base = tiny("llama", dtype="float32", vocab_size=204)
    first = train(base, tmp_path / "first", target_modules=ENDS).merge_and_unload()
    tuned = train(first, tmp_path / "second", **ROWS["a list"])
    refold.convert(base, tmp_path / "out", lora=[tmp_path / "first", tmp_path / "second"])
    adapters.assert_same_logits(*(models.logits(m, TOKENS) for m in (tmp_path / "out", tuned)))
