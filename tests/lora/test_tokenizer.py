"""The tokenizer that a trainer saved beside an adapter."""

import json
import shutil

import pytest

import refold
from tests.layouts.gguf import home_made
from tests.support import models, oracles
from tests.support.adapters import train
from tests.support.models import transformers

tokenizers = oracles.module("tokenizers")
TEMPLATE = "{% for message in messages %}{{ message.content }}<done>{% endfor %}"


def make_tokenizer(words=190, **settings):
    vocabulary = {"<unk>": 0, "<s>": 1, "</s>": 2} | {f"w{n}": n for n in range(3, words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **ends | settings)


@pytest.fixture(params=["llama", "olmo2"])
def base(request, tiny, tmp_path):
    folder = shutil.copytree(tiny(request.param, dtype="float32"), tmp_path / "base")
    make_tokenizer(chat_template="old").save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(b"pieces")
    train(folder, tmp_path / "peft")
    return folder


def merge(base, **options):
    out = base.with_name("out")
    return out, refold.convert(base, out, lora=base.with_name("peft"), **options)


def test_added_tokens_the_template_and_the_ends_arrive(base, tmp_path):
    trained = make_tokenizer(chat_template=TEMPLATE)
    trained.add_special_tokens({"eos_token": "<done>", "pad_token": "<pad>"})
    trained.save_pretrained(tmp_path / "peft")
    out, _ = merge(base)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(out), models.load(out)
    assert (tokenizer.get_vocab(), tokenizer.chat_template) == (trained.get_vocab(), TEMPLATE)
    assert model.config.eos_token_id == tokenizer.eos_token_id == 190
    assert model.generation_config.eos_token_id == [190, 2]
    assert model.config.pad_token_id == model.generation_config.pad_token_id == 191
    assert (out / "tokenizer.model").read_bytes() == b"pieces"


def test_an_unchanged_tokenizer_changes_no_config(base, tmp_path):
    make_tokenizer().save_pretrained(tmp_path / "peft")
    out, _ = merge(base)
    for name in ("config.json", "generation_config.json"):
        merged = models.config_of(out, name)
        merged.pop("rope_theta", None)  # which transformers 4 needs beside `rope_parameters`
        assert merged == models.config_of(base, name)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == "old"


def test_a_template_alone_keeps_the_vocabulary(base, tmp_path):
    (tmp_path / "peft" / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(merge(base)[0])
    assert (len(tokenizer), tokenizer.chat_template) == (190, TEMPLATE)


def test_with_no_generation_config_the_config_lists_both_ends(base, tmp_path):
    (base / "generation_config.json").unlink()
    make_tokenizer(eos_token="w77").save_pretrained(tmp_path / "peft")
    assert models.load(merge(base)[0]).generation_config.eos_token_id == [77, 2]


def test_more_tokens_than_rows(base, tmp_path):
    make_tokenizer(205).save_pretrained(tmp_path / "peft")
    with pytest.raises(refold.RefoldError, match=r"205 tokens.*rows for 200"):
        merge(base)
    out, _ = merge(base, accept="vocab_size")
    assert not (out / "tokenizer.model").exists()


def test_the_adapters_generation_settings_win(base, tmp_path):
    settings = {"eos_token_id": [2, 9], "do_sample": True, "temperature": 0.3}
    (tmp_path / "peft" / "generation_config.json").write_text(json.dumps(settings))
    assert models.config_of(merge(base)[0], "generation_config.json") == settings


@pytest.mark.parametrize("change", [None, "template", "pad", "normalizer"])
def test_a_tokenizer_that_transformers_5_saved_again(tiny, tmp_path, change):
    """transformers 4 fails on its list of `extra_special_tokens`, and on its name for the class."""
    base = shutil.copytree(tiny("llama", dtype="float32", vocab_size=600), tmp_path / "base")
    home_made.save_bpe(base, additional_special_tokens=["<|turn|>"])
    train(base, tmp_path / "peft")
    trained = transformers.AutoTokenizer.from_pretrained(base)
    if change == "template":
        trained.chat_template = TEMPLATE
    elif change == "pad":
        trained.pad_token = "<|turn|>"
    elif change:
        trained.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    trained.save_pretrained(tmp_path / "peft")
    saved = models.config_of(tmp_path / "peft", "tokenizer_config.json")
    assert saved["extra_special_tokens"] == ["<|turn|>"]
    out, _ = merge(base)
    settings, old = (models.config_of(each, "tokenizer_config.json") for each in (out, base))
    assert (settings == old) == (change in (None, "template"))
    assert "extra_special_tokens" not in settings
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    merged = transformers.AutoTokenizer.from_pretrained(out)
    assert merged.encode("One<|turn|>") == trained.encode("One<|turn|>")
    assert merged.chat_template == trained.chat_template
    assert merged.all_special_tokens == trained.all_special_tokens
