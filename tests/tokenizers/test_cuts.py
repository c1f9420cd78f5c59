"""Every pre-tokenizer of llama.cpp, judged by llama-tokenize."""

import functools
import json
import re

import pytest

from refold.containers.gguf.keys import all_typed
from refold.storage.blob import Blob
from refold.tokenizers import cuts, pre_tokenizers
from tests.layouts.gguf.home_made import PATTERNS
from tests.support import llama_cpp, oracles
from tests.tokenizers import bare
from tests.tokenizers.bare import tokenizers

TEXT = (
    "Hello world, it's THEY'RE we'll camelCaseWord (a+b)=c; x.y a/path/to//file ...!!!\n/ ?\n\n"
    "1 22 333 4444 55555 1234567 3.14 1,000 a  b   c         d \t e\n\nf \n g\r\n"
    "Größe señor 我想在苹果工作。こんにちは 안녕 ไทย, “so” `on` $5 end  "
)
MARKS = " किताब x\u0301y"  # most of llama.cpp's patterns only come near the originals on these
# llama.cpp does not cut these at a capital, nor Falcon's at bytes that are spelled as numbers.
UNLIKE_THE_ORIGINAL = dict.fromkeys(("tiny_aya", "kimi-k2", "youtu", "flint"), "CaseWord")
UNLIKE_THE_ORIGINAL["falcon"] = "我想在苹果工作。こんにちは 안녕 ไทย"


@functools.cache
def revealing_files():
    """A vocabulary trained on the uncut text, so that its merges cross any cut that is missing."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT + MARKS], trainer)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False)
    return {"tokenizer.json": Blob.holding(tokenizer.to_str().encode(), "tokenizer.json")}


def test_every_name_in_llama_cpps_source_is_known():
    source = oracles.file(oracles.LLAMA_CPP_SCRIPTS / "src/llama-vocab.cpp").read_text()
    ours = [*(name for cut in cuts.CUTS for name in cut.names.split()), *cuts.UNCUT]
    assert sorted(ours) == sorted(set(re.findall(r'tokenizer_pre == "(.*?)"', source)))


@pytest.mark.parametrize("name", [n for c in cuts.CUTS for n in c.names.split() if n != "pixtral"])
def test_a_name_cuts_as_in_llama_cpp_and_is_recognised_again(name, tmp_path):
    metadata = bare.to_keys(revealing_files(), 900) | all_typed({"tokenizer.ggml.pre": name})
    files, text = bare.to_files(metadata), TEXT + MARKS * (name == "qwen35")
    text = text.replace(UNLIKE_THE_ORIGINAL.get(name, "\0"), "")
    path, tokenizer = bare.save_keys(metadata, tmp_path / "v.gguf"), bare.loaded(files)
    pieces = [tokenizer.decode([n]) for n in llama_cpp.tokenize(path, text)]
    assert [tokenizer.decode([n]) for n in tokenizer.encode(text).ids] == pieces
    again = bare.to_keys(files, 900)["tokenizer.ggml.pre"].plain
    assert pre_tokenizers.find_cut(again).patterns == pre_tokenizers.find_cut(name).patterns


def split(pattern, *behaviour, **invert):
    behaviour = behaviour or ("isolated",)
    return tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), *behaviour, **invert)


def recognised(*steps):
    tokenizer = bare.loaded(revealing_files())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(list(steps))
    patterns = pre_tokenizers.patterns_of(json.loads(tokenizer.to_str())["pre_tokenizer"])
    return pre_tokenizers.recognise(patterns, False, None)


def test_definitions_are_recognised_as_releases_spell_them():
    steps = tokenizers.pre_tokenizers
    to_bytes = steps.ByteLevel(False, use_regex=False)
    qwen35 = oracles.module("transformers.models.qwen3_5.tokenization_qwen3_5").PRETOKENIZE_REGEX
    ling = (
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*"
        r"|\s*[\r\n]|\s+(?!\S)|\s+"
    )
    falcon = (steps.Punctuation("contiguous"), steps.ByteLevel(False), steps.Digits(False))
    assert recognised(split(qwen35), to_bytes) == "qwen35"
    assert recognised(split(ling), to_bytes) == "qwen2"
    assert recognised(split(PATTERNS["gpt-4o"], "removed", invert=True), to_bytes) == "gpt-4o"
    assert recognised(*falcon, split("[0-9][0-9][0-9]")) == "falcon"
    assert recognised(split(r"\p{N}", "removed", invert=True), steps.ByteLevel(False)) is None
    assert recognised(split(qwen35.replace(r"\p{N}|", r"\p{N}{2}|")), to_bytes) is None


def test_qwen35_comes_back_with_nfc_only_if_it_had_it():
    plain = bare.to_keys(revealing_files(), 900) | all_typed({"tokenizer.ggml.pre": "qwen35"})
    tokenizer = bare.loaded(bare.to_files(plain))
    assert tokenizer.encode("e\u0301").ids != tokenizer.encode("\xe9").ids
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    files = {"tokenizer.json": Blob.holding(tokenizer.to_str().encode())}
    back = bare.loaded(bare.to_files(bare.to_keys(files, 900)))
    assert back.encode("e\u0301").ids == back.encode("\xe9").ids
