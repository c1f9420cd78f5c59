"""The outputs of a set share one reading of the source."""

import refold
from refold.pipeline import readings
from tests.release import inputs


def test_a_set_reads_once_and_each_output_has_the_notes(tmp_path, monkeypatch):
    inputs.model(source := tmp_path / "in", "llama")
    flags = {"drop": "lm_head.*", "set": {"tie_word_embeddings": True}}
    alone = refold.convert(source, tmp_path / "alone.gguf", quant="q4_0", **flags)
    calls = []
    for name in ("open_source", "read_content"):
        own = getattr(readings, name)
        monkeypatch.setattr(
            readings, name, lambda *a, own=own, **k: (calls.append(own), own(*a, **k))[1]
        )
    second = refold.convert(source, tmp_path / "{quant}.gguf", quant="q8_0,q4_0", **flags).outputs[
        1
    ]
    assert len(calls) == 2
    assert any("lm_head" in text for text in alone.lossy)
    assert (second.lossy, second.edited) == (alone.lossy, alone.edited)
    assert (tmp_path / "Q4_0.gguf").read_bytes() == (tmp_path / "alone.gguf").read_bytes()
