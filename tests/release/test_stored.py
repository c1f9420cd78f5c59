"""What release 0.1.0 stored still opens, whole. Unlike a digest, none of this may be corrected."""

import json

import numpy as np
import pytest

import refold
from tests.release import inputs
from tests.release.jobs import STORED


def document(folder, name):
    return json.loads((folder / name).read_text())


def test_a_codebook_folder_packs_into_the_gguf_that_it_came_from(tmp_path):
    refold.convert(STORED / "codebook", tmp_path / "model.gguf")
    assert (tmp_path / "model.gguf").read_bytes() == (STORED / "model.gguf").read_bytes()


@pytest.mark.parametrize("source", ["model.gguf", "codebook"])
def test_refolds_own_gguf_keys_come_back(outputs, source):
    stored = (STORED / "model.gguf").read_bytes()
    assert b"refold.config" in stored and b"refold.tokenizer" in stored
    folder = outputs.path(f"stored/{source} > hf")
    config = document(folder, "config.json")
    assert (config["model_type"], config["sliding_window"]) == ("mistral", 128)
    assert document(folder, "tokenizer.json")["normalizer"] == {"type": "NFC"}


def test_facts_beyond_an_mlc_context_window_come_back(outputs):
    assert "beyond_context_window" in (STORED / "mlc/mlc-chat-config.json").read_text()
    config = document(outputs.path("stored/mlc > hf"), "config.json")
    assert (config["sliding_window"], config["max_position_embeddings"]) == (128, 512)


def test_a_layout_file_reads_the_folder_that_it_wrote(outputs):
    weights = refold.open(outputs.path("stored/acme > hf from_=@stored/acme.yaml"))
    assert len(weights) == 12
    for name, tensor in weights.items():
        assert np.array_equal(tensor, inputs.values(name, tensor.shape)), name


def test_a_precision_map_chooses_the_same_types(outputs, tmp_path):
    report = refold.convert(
        outputs.path("wide_moe"),
        tmp_path / "model.gguf",
        precision=STORED / "precision.yaml",
        dry_run=True,
    )
    types = {row["name"].split(".")[-2]: row["dtype"].lower() for row in report.tensors}
    assert {name: kind for name, kind in types.items() if kind != "f32"} == {
        "token_embd": "q6_k",
        "output": "q6_k",
        "attn_q": "q8_0",
        "attn_k": "bf16",
        "attn_v": "f16",
        "attn_output": "q8_0",
        "ffn_gate_exps": "tq2_0",
        "ffn_up_exps": "tq2_0",
        "ffn_down_exps": "q4_k",
    }
