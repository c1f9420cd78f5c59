"""Keys that other writers put in a GGUF. What llama.cpp makes of the file must come back."""

import pytest

import refold
from tests.families import checks, tiny
from tests.support import llama_cpp, models, oracles

gguf = oracles.module("gguf")


def rewritten(path, changes):
    """A copy made by gguf-py, with these keys after the architecture's name. None removes one."""
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    changes = {f"{architecture}.{key}": value for key, value in changes.items()}
    writer = gguf.GGUFWriter(path.with_name("other.gguf"), architecture)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "refold.", "general.architecture", *changes)):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in changes.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_name("other.gguf")


def written(tmp_path, name, **changes):
    refold.convert(tiny.save(name, tmp_path / "hf", **changes), tmp_path / "m.gguf", dtype="f32")
    return tmp_path / "m.gguf"


def assert_comes_back_as_run(name, path):
    refold.convert(path, path.with_name("back"))
    ids, actual = llama_cpp.logits(path, tiny.PROMPT)
    expected = models.logits(tiny.load(name, path.with_name("back")), [ids])[0]
    assert tiny.error(actual, expected) < checks.BOUND


def test_ollamas_names_for_gemma_3s_two_rope_bases(tmp_path):
    ours = dict.fromkeys(("rope.freq_base", "rope.freq_base_swa"))
    theirs = {"rope.global.freq_base": 700000.0, "rope.local.freq_base": 3000.0}
    refold.convert(rewritten(written(tmp_path, "gemma3_text"), ours | theirs), tmp_path / "back")
    rope = tiny.load("gemma3_text", tmp_path / "back").config.rope_parameters
    assert rope["full_attention"]["rope_theta"] == 700000
    assert rope["sliding_attention"]["rope_theta"] == 3000


def test_a_window_pattern_with_a_value_for_each_layer(tmp_path):
    slides = [False, True, True, False, True, False, True]
    other = rewritten(
        written(tmp_path, "gemma3_text"), {"attention.sliding_window_pattern": slides}
    )
    refold.convert(other, tmp_path / "back")
    kinds = tiny.load("gemma3_text", tmp_path / "back").config.layer_types
    assert [kind == "sliding_attention" for kind in kinds] == slides


def test_an_attention_factor_under_yarn_is_translated(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 96}
    path = written(tmp_path, "qwen2", rope_parameters=yarn)
    other = rewritten(path, {"rope.scaling.attn_factor": 1.5})
    assert refold.diff(path, other).verdict == "different"
    assert_comes_back_as_run("qwen2", other)


def test_a_key_that_only_llama_cpp_obeys_stops_a_change_of_layout(tmp_path):
    path = written(tmp_path, "qwen2")
    other = rewritten(path, {"rope.scaling.attn_factor": 1.5})
    assert refold.diff(path, other).verdict == "different"
    with pytest.raises(refold.RefoldError, match=r"qwen2\.rope\.scaling\.attn_factor"):
        refold.convert(other, tmp_path / "back")
    refold.convert(other, tmp_path / "small.gguf", quant="q8_0")
    assert llama_cpp.metadata(tmp_path / "small.gguf")["qwen2.rope.scaling.attn_factor"][1] == 1.5
