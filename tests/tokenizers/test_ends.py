"""The tokens that llama.cpp puts around a text, and those at which it stops."""

import json
import re
import shutil

import pytest

import refold
from refold.tensors.notes import Notes
from tests.layouts.gguf import home_made
from tests.support import llama_cpp, models
from tests.tokenizers import bare
from tests.tokenizers.bare import tokenizers


@pytest.fixture
def folder(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama", vocab_size=600), tmp_path / "hf")
    home_made.save_bpe(folder, eos_token="<|pad|>")
    return folder


def stops_of_llama_cpp(path):
    log = llama_cpp.run("llama-tokenize", "-m", path, "-p", "a", "--ids").stderr
    return set(map(int, re.findall(r"EOG token += (\d+)", log)))


def stop_at(folder, ids):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))


def frame_with(folder, single, **ids):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    special = [(f"<|{name}|>", number) for name, number in ids.items()]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single, None, special)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("count", [1, 2, 5, 6])
def test_llama_cpp_stops_at_every_end_token_or_a_refusal_names_it(folder, count):
    further, path = list(range(300, 300 + count)), folder.with_name("m.gguf")
    stop_at(folder, [0, 2, *further])  # llama.cpp knows 2 by its name
    accepted = refold.convert(folder, path, accept="eos_token_id").accepted
    assert stops_of_llama_cpp(path) == {0, 2, *further[:5]}
    assert accepted == ["eos_token_id"] * (count == 6)
    back = bare.to_files(bare.keys_in(path))["generation_config.json"].read()
    assert json.loads(back)["eos_token_id"] == [0, 2, *further]


def test_a_model_that_fills_in_keeps_its_infill_tokens(folder):
    (folder / "added_tokens.json").write_text('{"<|fim_prefix|>": 590, "<|file_sep|>": 591}')
    stop_at(folder, [300, 301, 302])
    notes = Notes()
    metadata = bare.to_keys(bare.files_in(folder), notes=notes)
    assert not any("fim" in key for key in metadata)
    assert "no key left" in notes.texts("refused")[0]


@pytest.mark.parametrize("source", ["hf", "gguf"])
def test_end_tokens_that_are_set_stop_llama_cpp(folder, source):
    path = folder.with_name("m.gguf")
    if source == "gguf":
        refold.convert(folder, folder := folder.with_name("first.gguf"))
    refold.convert(folder, path, set={"eos_token_id": [310, 311]})
    assert stops_of_llama_cpp(path) == {2, 310, 311}


def test_the_post_processors_tokens_go_around_a_text_whatever_the_settings_name(folder):
    home_made.save_bpe(folder, eos_token="<|pad|>", add_eos_token=False)
    frame_with(folder, "<|end|> $A <|begin|>", end=2, begin=1)
    original, path = models.transformers.AutoTokenizer.from_pretrained(folder), folder / "../m.gguf"
    assert any("contradicts add_eos" in text for text in refold.convert(folder, path).warnings)
    refold.convert(path, folder.with_name("back"))
    back = models.transformers.AutoTokenizer.from_pretrained(folder.with_name("back"))
    expected = original("the fox").input_ids
    assert (expected[0], expected[-1]) == (2, 1)
    assert llama_cpp.tokenize(path, "the fox") == back("the fox").input_ids == expected
    assert (back.bos_token, back.eos_token) == ("<|begin|>", "<|pad|>")
    assert 0 in stops_of_llama_cpp(path)
    assert bare.compare(bare.files_in(folder), bare.keys_in(path)).differences == []


@pytest.mark.parametrize("template", ["<|begin|>{{ x }}", "<|end|><|begin|>{{ x }}"])
def test_several_tokens_before_a_text_are_refused_unless_a_chat_has_them(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    frame_with(folder, "<|end|> <|begin|> $A", end=2, begin=1)
    notes = Notes()
    metadata = bare.to_keys(bare.files_in(folder), notes=notes)
    assert "several tokens" in notes.texts("warning" if "<|end|>" in template else "refused")[0]
    assert metadata["tokenizer.ggml.add_bos_token"].plain is False
    assert bare.loaded(bare.to_files(metadata)).encode("").ids == [2, 1]
