"""A GGUF's name and licence against llama.cpp's converter, and the card of a derived folder."""

import shutil

import pytest

import refold
from tests.layouts.gguf import home_made
from tests.support import adapters, cli, llama_cpp, models, oracles

CARD = """---
license: other
license_name: tiny-licence
license_link: https://example.org/licence
language:
- en
- no
pipeline_tag: text-generation
tags: [chat, "größe"]
base_model:
- tiny-lab/foundation-v2
- https://example.org/other
datasets: tiny-lab/short-stories
model-index:
- name: scores of the base
---
# The base

It scores 99 on everything.
"""


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain") / "plain"
    shutil.copytree(tiny("llama", hidden_size=384, intermediate_size=256, vocab_size=600), folder)
    home_made.save_bpe(folder)
    return folder


def published(plain, folder, card=CARD):
    shutil.copytree(plain, folder)
    (folder / "README.md").write_bytes(card if isinstance(card, bytes) else card.encode())
    return folder


def general(path):
    return {k: v for k, v in llama_cpp.metadata(path).items() if k.startswith("general.")}


def card_of(folder):
    return oracles.module("huggingface_hub").ModelCard.load(folder / "README.md")


@pytest.mark.parametrize(
    "name", ["tiny-llama-1.5M-instruct-v0.3", "Tiny-2m-A1M-Chat-128k-BF16", "my_model", "Tiny-70B"]
)
def test_the_general_keys_are_the_converters(plain, tmp_path, name):
    folder = published(plain, tmp_path / name, CARD.replace("-v2", ""))
    refold.convert(folder, tmp_path / "ours.gguf")
    theirs = general(llama_cpp.convert(folder, tmp_path / "theirs.gguf", pre="llama-bpe"))
    if name == "Tiny-70B":  # a size that cannot be this model's does not describe a fine-tune
        theirs = {k: v for k, v in theirs.items() if not k.endswith(("basename", "finetune"))}
    kind, address = theirs["general.dataset.0.repo_url"]  # which leads to no data set
    theirs["general.dataset.0.repo_url"] = kind, address.replace("/tiny-lab", "/datasets/tiny-lab")
    assert general(tmp_path / "ours.gguf") == theirs
    assert theirs["general.languages"][1] == ["en", "no"]


@pytest.mark.parametrize(
    "card",
    [
        b"\xef\xbb\xbf" + CARD.replace("\n", "\r\n").encode(),
        CARD.replace("\n- ", "\n\t- "),
        CARD.replace("- name: scores", "- name: [: scores"),
    ],
)
def test_a_card_as_editors_save_it_says_the_same(plain, tmp_path, card):
    for kind, text in (("clean", CARD), ("saved", card)):
        source = published(plain, tmp_path / kind / "model", text)
        assert not refold.convert(source, tmp_path / f"{kind}.gguf").warnings
    assert general(tmp_path / "saved.gguf") == general(tmp_path / "clean.gguf")


def test_a_malformed_field_is_named(plain, tmp_path):
    source = published(plain, tmp_path / "model", CARD.replace("tags: [", "tags: [["))
    [warning] = refold.convert(source, tmp_path / "model.gguf").warnings
    assert "`tags` is not valid YAML" in warning
    assert general(tmp_path / "model.gguf")["general.license"][1] == "other"


def test_a_folder_of_the_hubs_cache_has_the_hubs_name(smollm):
    assert cli.run("inspect", smollm, "--json").json["name"] == "SmolLM2 135M Instruct"


def test_a_copy_keeps_the_card_and_a_quantized_folder_gets_its_own(plain, tmp_path):
    source = published(plain, tmp_path / "models--tiny-lab--Tiny-1M" / "snapshots" / "0a1b")
    refold.convert(source, tmp_path / "copy", max_shard_size="1MB")
    assert (tmp_path / "copy" / "README.md").read_text() == CARD
    refold.convert(source, tmp_path / "fp8", quant="fp8")
    card = card_of(tmp_path / "fp8")
    assert card.data.base_model == ["tiny-lab/Tiny-1M"]
    assert card.data.base_model_relation == "quantized"
    assert (card.data.license_name, card.data.language) == ("tiny-licence", ["en", "no"])
    assert "quantized to fp8" in card.text
    assert "scores" not in card.content


def test_a_merge_says_what_it_was_made_from(plain, tmp_path):
    source = published(plain, tmp_path / "Tiny-1M")
    base = models.load(source)
    base.name_or_path = base.config._name_or_path = "tiny-lab/Tiny-1M"
    adapters.train(base, tmp_path / "sql")
    refold.convert(source, tmp_path / "merged", lora=tmp_path / "sql")
    card = card_of(tmp_path / "merged")
    assert card.data.base_model == ["tiny-lab/Tiny-1M"]
    assert (card.data.license, card.data.datasets) == ("other", None)
    assert "merged with the adapter `sql`" in card.text
    assert "scores" not in card.content
    assert str(tmp_path) not in card.content

    refold.convert(source, tmp_path / "base.gguf")
    names = {"sql-helper-BF16.gguf": "Sql Helper", "model.gguf": "Tiny 1M Sql"}
    for file, start in zip(names, (source, tmp_path / "base.gguf"), strict=True):
        refold.convert(start, tmp_path / file, lora=tmp_path / "sql")
        keys = {key: value for key, (_, value) in general(tmp_path / file).items()}
        assert keys["general.name"] == names[file]
        assert keys["general.base_model.count"] == 1
        assert keys["general.base_model.0.repo_url"].endswith("/tiny-lab/Tiny-1M")
        assert keys["general.license"] == "other"
        assert not any("dataset" in key or "base_model.1" in key for key in keys)


def test_the_licence_of_a_gguf_reaches_a_folder(plain, tmp_path):
    refold.convert(published(plain, tmp_path / "Tiny-1M"), tmp_path / "model.gguf")
    refold.convert(tmp_path / "model.gguf", tmp_path / "back")
    assert card_of(tmp_path / "back").data.license_link == "https://example.org/licence"
    refold.convert(tmp_path / "back", tmp_path / "again.gguf")
    assert general(tmp_path / "again.gguf")["general.name"][1] == "Tiny 1M"


def test_a_name_does_not_make_llama_cpp_tokenize_as_phi_3(plain, tmp_path):
    source = published(plain, tmp_path / "model", "---\nmodel_name: Delphi3\n---\n")
    refold.convert(source, tmp_path / "model.gguf")
    assert general(tmp_path / "model.gguf")["general.name"][1] == "Delphi 3"
    tokenizer = models.transformers.AutoTokenizer.from_pretrained(source)
    text = f"a{tokenizer.eos_token}  b"
    assert llama_cpp.tokenize(tmp_path / "model.gguf", text) == tokenizer.encode(text)
