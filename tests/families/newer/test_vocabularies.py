"""The vocabularies that only the newer llama.cpp has in its tokenizer suite."""

from tests.families.newer import library
from tests.tokenizers.suite import assert_recorded_ids_and_way_back


def test_qwen3_5_gives_its_recorded_ids_and_goes_back(tmp_path):
    assert_recorded_ids_and_way_back(library.NEWER / "models" / "ggml-vocab-qwen35.gguf", tmp_path)
