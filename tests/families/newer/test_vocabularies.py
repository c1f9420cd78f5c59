"""The vocabularies that only the newer llama.cpp has."""

import pytest

from refold.containers.gguf.keys import all_typed
from refold.tokenizers import cuts, pre_tokenizers
from tests.families.newer import library
from tests.tokenizers import bare
from tests.tokenizers.suite import assert_recorded_ids_and_way_back
from tests.tokenizers.test_cuts import TEXT, UNLIKE_THE_ORIGINAL, revealing_files


def test_qwen3_5_gives_its_recorded_ids_and_goes_back(tmp_path):
    assert_recorded_ids_and_way_back(library.NEWER / "models" / "ggml-vocab-qwen35.gguf", tmp_path)


@pytest.mark.parametrize("cut", cuts.NEWER_CUTS, ids=lambda cut: cut.names)
def test_a_newer_name_cuts_alike_and_is_only_for_its_own_family(cut, tmp_path):
    metadata = bare.to_keys(revealing_files(), 900) | all_typed({"tokenizer.ggml.pre": cut.names})
    tokenizer = bare.loaded(bare.to_files(metadata))
    text = TEXT.replace(UNLIKE_THE_ORIGINAL.get(cut.names, "\0"), "")
    ids = library.tokenize(bare.save_keys(metadata, tmp_path / "v.gguf"), text)
    assert ids == tokenizer.encode(text).ids
    assert pre_tokenizers.recognise(cut.patterns, cut.whole_words, cut.names) == cut.names
    assert pre_tokenizers.recognise(cut.patterns, cut.whole_words, None) != cut.names
