"""A planted fault is found in every pair of layouts, and a right conversion raises no alarm."""

import json
import shutil
from unittest import mock

import pytest

import refold
from refold.containers.gguf.keys import all_typed
from refold.model.model import Model, Origin
from refold.model.options import Options
from refold.pipeline.reading import open_source, read_content, start_job
from refold.storage.blob import Blob
from refold.storage.locate import locate
from refold.tokenizers import comparison
from tests.layouts.gguf import home_made
from tests.support import llama_cpp, models, oracles
from tests.tokenizers import bare


def swap_ids(definition):
    vocabulary = definition["model"]["vocab"]
    first, second = sorted(vocabulary, key=vocabulary.get)[400:402]
    vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]


def other_cut(definition):
    definition["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = home_made.PATTERNS[
        "qwen2"
    ]


FAULTS = {
    "vocabulary": ("tokenizer.json", swap_ids),
    "merges": ("tokenizer.json", lambda d: d["model"]["merges"].reverse()),
    "pre_tokenizer": ("tokenizer.json", other_cut),
    "added_tokens": ("tokenizer.json", lambda d: d["added_tokens"][-1].update(special=True)),
    "add_bos_token": ("tokenizer.json", lambda d: d.update(post_processor=None)),
    "pad_token": ("tokenizer_config.json", lambda d: d.update(pad_token="<|end|>")),
    "chat_template": ("tokenizer_config.json", lambda d: d.update(chat_template="{{ other }}")),
    "stop_tokens": ("generation_config.json", lambda d: d.update(eos_token_id=[2, 1])),
}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama", vocab_size=600), tmp_path / "hf")


@pytest.fixture
def files(folder):
    home_made.save_bpe(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 0]}')
    return bare.files_in(folder)


def edited(files, name, change):
    document = json.loads(files[name].read())
    change(document)
    return files | {name: Blob.holding(json.dumps(document).encode(), name)}


def keys_of(result):
    return [difference.key.removeprefix("tokenizer.") for difference in result.differences]


@pytest.mark.parametrize("key", FAULTS)
def test_a_fault_is_found_in_files_and_in_a_gguf(files, key):
    faulty = edited(files, *FAULTS[key])
    for right in (files, bare.to_keys(files)):
        for wrong in (faulty, bare.to_keys(faulty)):
            assert keys_of(bare.compare(right, wrong)) == [key]
            assert keys_of(bare.compare(wrong, right)) == [key]


@pytest.mark.parametrize("key", ["vocabulary", "merges"])
@pytest.mark.parametrize("beside", [True, False])
def test_a_fault_in_tokenizer_json_is_found_against_sentencepiece(folder, key, beside):
    home_made.save_sentencepiece(folder)
    older = bare.files_in(folder)
    models.transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    if not beside:
        (folder / "tokenizer.model").unlink()
    newer = bare.files_in(folder)
    assert keys_of(bare.compare(older, newer)) == []
    faulty = edited(newer, *FAULTS[key])
    assert key in keys_of(bare.compare(newer, faulty))
    if key == "vocabulary" or not beside:
        assert key in keys_of(bare.compare(bare.to_keys(older), faulty))


@pytest.mark.parametrize("kind", ["bpe", "no bos", "pieces", "no prefix", "json alone", "SmolLM2"])
def test_neither_converter_raises_an_alarm(folder, kind, tmp_path):
    if kind == "SmolLM2":
        folder = oracles.hub_model(oracles.SMOLLM)
    elif kind in ("bpe", "no bos"):
        home_made.save_bpe(folder, adds_bos=kind == "bpe")
    else:
        home_made.save_sentencepiece(folder, prefix=kind != "no prefix")
    if kind == "json alone":
        models.transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        (folder / "tokenizer.model").unlink()
    pre = "smollm" if kind == "SmolLM2" else "llama-bpe"
    theirs = llama_cpp.convert(folder, tmp_path / "v.gguf", "f16", "--vocab-only", pre=pre)
    files = bare.files_in(folder)
    ours = bare.to_keys(files)
    alarms = keys_of(bare.compare(files, bare.keys_in(theirs)))
    if kind == "json alone":  # their converter takes a null add_prefix_space for false
        assert llama_cpp.tokenize(theirs, "the fox") != bare.loaded(files).encode("the fox").ids
        alarms.remove("space_prefix")
    assert alarms == []
    for other in (ours, bare.to_files(ours)):
        result = bare.compare(files, other)
        assert (result.differences, result.unstated) == ([], [])
        assert {"vocabulary", "merges", "chat template"} < set(result.compared)


def test_what_one_side_does_not_state_is_a_warning(files):
    metadata = bare.to_keys(files)
    for key in ("chat_template", "ggml.eos_token_ids", "ggml.eot_token_id", "ggml.pre"):
        del metadata[f"tokenizer.{key}"]
    result = bare.compare(files, metadata)
    assert result.differences == []
    assert [text[:16] for text in result.unstated] == ["B does not state"] * 3
    assert not {"chat template", "stop tokens", "pre-tokenizer"} & set(result.compared)
    assert bare.compare({}, files).unstated == ["A has no tokenizer."]


def test_a_flipped_key_is_a_difference(files):
    flipped = bare.to_keys(files) | all_typed({"tokenizer.ggml.add_bos_token": False})
    assert bare.compare(files, flipped).differences == [("tokenizer.add_bos_token", [1], [])]


def test_equal_bytes_are_not_parsed(files):
    with mock.patch.object(comparison, "read_files", side_effect=AssertionError):
        assert "vocabulary" in bare.compare(files, dict(files)).compared


def test_tokenizers_that_cannot_be_read_differ_by_their_bytes(files):
    odd = edited(files, "tokenizer.json", lambda d: d["model"].update(type="WordLevel"))
    result = bare.compare(odd, edited(odd, "tokenizer.json", swap_ids))
    assert keys_of(result) == ["json"]
    assert "WordLevel" in result.unstated[0]


def test_mlcs_chat_formats_are_compared(files):
    a, b = (
        Model(None, {}, files=files, origin=Origin("mlc", {"conv_template": {"seps": [mark]}}))
        for mark in "xy"
    )
    assert keys_of(comparison.compare_tokenizers(a, b)) == ["conv_template.seps"]


@pytest.mark.parametrize("layout", ["gguf", "codebook", "mlc", "meta", "megatron", "rtp-llm"])
def test_a_converted_model_has_its_sources_tokenizer(folder, files, layout):
    def model_in(path):
        return read_content(open_source(locate(path), start_job(Options())))

    target = folder.with_name("out.gguf" if layout == "gguf" else "out")
    refold.convert(folder, target, to=layout, accept="conv_template" if layout == "mlc" else ())
    result = comparison.compare_tokenizers(model_in(folder), model_in(target))
    assert (result.differences, result.unstated) == ([], [])
    (folder / "tokenizer.json").write_bytes(
        edited(files, "tokenizer.json", swap_ids)["tokenizer.json"].read()
    )
    result = comparison.compare_tokenizers(model_in(folder), model_in(target))
    assert keys_of(result) == ["vocabulary"]
