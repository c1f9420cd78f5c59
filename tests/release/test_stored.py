"""What the releases stored still opens, whole. Unlike a digest, none of this may be corrected."""

import json

import gguf
import numpy as np
import pytest
import yaml

import refold
from tests.release import inputs
from tests.release.jobs import STORED
from tests.release.outlines import OUTLINES, shapes_of

NEWER = STORED / "0.2.0"


def document(folder, name):
    return json.loads((folder / name).read_text())


def test_a_codebook_folder_packs_into_the_gguf_that_it_came_from(tmp_path):
    refold.convert(STORED / "codebook", tmp_path / "model.gguf")
    assert (tmp_path / "model.gguf").read_bytes() == (STORED / "model.gguf").read_bytes()


@pytest.mark.parametrize("source", ["model.gguf", "codebook", "0.2.0/model.gguf"])
def test_refolds_own_gguf_keys_come_back(outputs, source):
    stored = (STORED / "model.gguf").read_bytes()
    assert b"refold.config" in stored and b"refold.tokenizer" in stored
    folder = outputs.path(f"stored/{source} > hf")
    config = document(folder, "config.json")
    assert (config["model_type"], config["sliding_window"]) == ("mistral", 128)
    assert document(folder, "tokenizer.json")["normalizer"] == {"type": "NFC"}


@pytest.mark.parametrize("source", ["mlc", "0.2.0/mlc"])
def test_facts_beyond_an_mlc_context_window_come_back(outputs, source):
    assert "beyond_context_window" in (STORED / source / "mlc-chat-config.json").read_text()
    config = document(outputs.path(f"stored/{source} > hf"), "config.json")
    assert (config["sliding_window"], config["max_position_embeddings"]) == (128, 512)


@pytest.mark.parametrize(("source", "count"), [("acme", 12), ("0.2.0/acme", 14)])
def test_a_layout_file_reads_the_folder_that_it_wrote(outputs, source, count):
    weights = refold.open(outputs.path(f"stored/{source} > hf from_=@stored/{source}.yaml"))
    assert len(weights) == count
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


def test_a_codebook_folder_of_weighted_types_packs_into_the_gguf_that_it_came_from(outputs):
    packed = outputs.path("stored/0.2.0/codebook > gguf")
    assert packed.read_bytes() == (NEWER / "student.gguf").read_bytes()


def test_an_embedders_missing_head_and_its_modules_come_back(outputs):
    stored = (NEWER / "embedder.gguf").read_bytes()
    assert b"refold.headless" in stored and b"refold.modules" in stored
    folder = outputs.path("stored/0.2.0/embedder.gguf > hf")
    assert document(folder, "config.json")["architectures"] == ["Qwen3Model"]
    kinds = [module["type"].rpartition(".")[2] for module in document(folder, "modules.json")]
    assert kinds == ["Transformer", "Pooling", "Normalize"]
    assert document(folder, "config_sentence_transformers.json")["prompts"] == {"query": "Find: "}


def test_a_scorer_comes_back_with_its_one_label(outputs):
    assert b"refold.one_label" in (NEWER / "scorer.gguf").read_bytes()
    folder = outputs.path("stored/0.2.0/scorer.gguf > hf")
    assert document(folder, "config.json")["id2label"] == {"0": "good"}
    assert refold.open(folder)["score.weight"].shape == (1, 32)


def test_a_wrappers_config_and_processor_come_back_from_its_mmproj(outputs):
    stored = (NEWER / "mmproj-vision.gguf").read_bytes()
    assert b"refold.config" in stored and b"refold.processors" in stored
    folder = outputs.path("stored/0.2.0/vision.gguf > hf")
    source = OUTLINES["small_smolvlm"]["documents"]
    assert document(folder, "preprocessor_config.json") == source["preprocessor_config.json"]
    for key in ("model_type", "scale_factor", "image_token_id"):
        assert document(folder, "config.json")[key] == source["config.json"][key]
    shapes = {name: tensor.shape for name, tensor in refold.open(folder).items()}
    assert shapes == shapes_of("small_smolvlm")


def test_the_precision_map_that_fit_saved_chooses_the_types_that_it_names(outputs):
    rules = yaml.safe_load((NEWER / "fitted.yaml").read_text())["rules"]
    path = outputs.path("thin > gguf precision=@stored/0.2.0/fitted.yaml imatrix=@thin.dat")
    types = {each.tensor_type.name.lower() for each in gguf.GGUFReader(path).tensors}
    assert types == {"f32", *(rule["type"] for rule in rules)}
