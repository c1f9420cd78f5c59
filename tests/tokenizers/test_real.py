"""Released tokenizers: llama.cpp's own test suite, and some from the hub."""

import pytest

from refold.tensors.notes import Notes
from tests.layouts.gguf.home_made import AWKWARD
from tests.support import llama_cpp, oracles
from tests.tokenizers import bare
from tests.tokenizers.suite import assert_recorded_ids_and_way_back

SUITE = [
    *("bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2"),
    *("llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2", "refact", "starcoder"),
]
TEXT = " ".join(AWKWARD)
# llama.cpp's WordPiece keeps only the first letter of a decomposed one, which breaks Hangul.
PLAIN = " ".join(line for line in AWKWARD if "안" not in line and "🚀" not in line) + " 我想 ① ﬁn"


def suite_file(name):
    return oracles.file(oracles.LLAMA_CPP_SCRIPTS / "models" / f"ggml-vocab-{name}.gguf")


def hub_files(name, *left_out):
    patterns = ["config.json", "tokenizer*", "vocab.*", "merges.txt", "special*", "*.model"]
    files = bare.files_in(oracles.hub_model(name, patterns))
    return {file: blob for file, blob in files.items() if file not in left_out}


def test_no_vocabulary_with_recorded_ids_is_left_out():
    recorded = suite_file("gpt-2").parent.glob("*.gguf.out")
    assert sorted(p.name[len("ggml-vocab-") : -len(".gguf.out")] for p in recorded) == SUITE


@pytest.mark.parametrize("name", SUITE)
def test_llama_cpps_suite_gives_its_recorded_ids_and_goes_back(name, tmp_path):
    assert_recorded_ids_and_way_back(suite_file(name), tmp_path)


def test_xlm_roberta_from_either_file_is_the_converters_vocabulary(tmp_path):
    theirs, name = bare.keys_in(suite_file("nomic-bert-moe")), "FacebookAI/xlm-roberta-base"
    ours, older = (bare.to_keys(hub_files(name, *out), 250048) for out in ((), ["tokenizer.json"]))
    for key in ("tokens", "scores", "precompiled_charsmap", "add_eos_token", "mask_token_id"):
        assert ours[f"tokenizer.ggml.{key}"] == older[f"tokenizer.ggml.{key}"]
    assert bare.compare(ours, theirs).differences == []
    back = bare.loaded(bare.to_files(theirs))
    path = bare.save_keys(ours, tmp_path / "v.gguf")
    assert llama_cpp.tokenize(path, PLAIN) == back.encode(PLAIN).ids
    assert back.encode("a", "a").tokens == ["<s>", "▁a", "</s>", "</s>", "▁a", "</s>"]


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("openai-community/gpt2", True),
        ("EleutherAI/pythia-70m", False),
        ("sentence-transformers/all-MiniLM-L6-v2", True),
        ("FacebookAI/roberta-base", True),
        ("google-t5/t5-small", True),
    ],
)
def test_a_hub_tokenizer_gives_the_same_ids_there_and_back(name, older, tmp_path):
    files, notes = hub_files(name), Notes()
    original, metadata = bare.loaded(files), bare.to_keys(files, notes=notes)
    original.no_padding()
    original.no_truncation()
    assert notes.texts("warning") == []
    path = bare.save_keys(metadata, tmp_path / "v.gguf")
    # llama-tokenize appends a token only where it also puts one first.
    expected = original.encode(PLAIN, add_special_tokens="t5" not in name).ids
    assert llama_cpp.tokenize(path, PLAIN) == expected

    returned = bare.to_files(metadata)
    auto = oracles.module("transformers").AutoTokenizer
    back = auto.from_pretrained(bare.save_files(returned, tmp_path / "back"))
    pair = (TEXT + " <mask> [MASK] <extra_id_3>", PLAIN)
    assert back(*pair).input_ids == original.encode(*pair).ids
    ids = original.encode(TEXT).ids
    assert back.decode(ids, skip_special_tokens=True) == original.decode(ids)
    if "MiniLM" in name:
        assert back(*pair).token_type_ids == original.encode(*pair).type_ids
    assert bare.compare(files, metadata).differences == []
    assert bare.compare(files, returned).differences == []

    if older:  # as it was saved before there was a tokenizer.json
        path = bare.save_keys(bare.to_keys(hub_files(name, "tokenizer.json")), path)
        # llama-tokenize appends a token only where it also puts one first.
    expected = original.encode(PLAIN, add_special_tokens="t5" not in name).ids
    assert llama_cpp.tokenize(path, PLAIN) == expected


def test_a_cased_word_piece_warns_and_comes_back_cased():
    files, notes = hub_files("google-bert/bert-base-cased"), Notes()
    metadata = bare.to_keys(files, notes=notes)
    assert "keeps capitals" in notes.texts("warning")[0]
    assert (
        bare.loaded(bare.to_files(metadata)).encode(TEXT).ids == bare.loaded(files).encode(TEXT).ids
    )
