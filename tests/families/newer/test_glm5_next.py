"""GLM-5-Next's language model, against the newer library and its converter."""

import refold
from tests.families import checks, glm5_next, tiny, wrapped
from tests.families.newer import library
from tests.families.newer.test_families import IDS
from tests.support import llama_cpp, models


def test_it_computes_the_logits_of_transformers(tmp_path):
    folder = glm5_next.save(tmp_path / "hf")
    refold.convert(folder, tmp_path / "f32.gguf", dtype="f32", text_only=True)
    expected = models.logits(wrapped.load(folder), [IDS])[0]
    assert tiny.error(library.logits(tmp_path / "f32.gguf", IDS), expected) < checks.BOUND


def test_its_converter_and_its_quantizer_write_the_same_tensors(tmp_path):
    folder = glm5_next.with_mtp_layer(glm5_next.save(tmp_path / "hf"))
    ours, theirs = tmp_path / "ours.gguf", library.convert(folder, tmp_path / "theirs.gguf")
    refold.convert(folder, ours, text_only=True)
    library.assert_same_tensors(ours, theirs)
    assert refold.diff(ours, theirs).mismatches == []

    refold.convert(folder, tmp_path / "q4.gguf", quant="q4_k_m", text_only=True)
    quantized = (tmp_path / "q4.gguf", library.quantize(ours, tmp_path / "their-q4.gguf"))
    our_types, their_types = ({n: t[0] for n, t in llama_cpp.tensors(p).items()} for p in quantized)
    assert our_types == their_types
    assert refold.diff(*quantized).passed
