"""The check of one vocabulary of llama.cpp's tokenizer suite."""

from refold.tokenizers.pre_tokenizers import find_cut
from tests.support import llama_cpp
from tests.tokenizers import bare

TOO_BIG_TO_LOAD_AGAIN = ("command-r", "llama-bpe", "qwen2")


def assert_recorded_ids_and_way_back(path, tmp_path):
    name = path.stem.removeprefix("ggml-vocab-")
    original = bare.keys_in(path)
    files = bare.to_files(original)
    tokenizer = bare.loaded(files)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    recorded = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(recorded) > 40
    for text, ids in zip(texts, recorded, strict=False):
        assert tokenizer.encode(text, add_special_tokens=False).ids == list(map(int, ids.split()))

    again = bare.to_keys(files, original["tokenizer.ggml.tokens"].items[1])
    assert again["tokenizer.ggml.model"] == original["tokenizer.ggml.model"]
    assert again.get("tokenizer.ggml.merges") == original.get("tokenizer.ggml.merges")
    if name in TOO_BIG_TO_LOAD_AGAIN:  # equal bytes will do
        assert again["tokenizer.ggml.tokens"] == original["tokenizer.ggml.tokens"]
        cut, same = (find_cut(keys["tokenizer.ggml.pre"].plain) for keys in (original, again))
        assert cut == same
        return
    if name != "gemma-4":
        assert bare.compare(original, again).differences == []
    longest = max(texts, key=len)
    found = llama_cpp.tokenize(bare.save_keys(again, tmp_path / "v.gguf"), longest, add_bos=False)
    assert found == list(map(int, recorded[texts.index(longest)].split()))
