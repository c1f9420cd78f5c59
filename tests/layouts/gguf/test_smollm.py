"""A real model, from end to end."""

import shutil

import numpy as np
import pytest

import refold
from refold.containers.gguf.reader import open_gguf
from refold.storage.locate import locate
from tests.layouts.gguf.home_made import AWKWARD, gguf
from tests.support import llama_cpp, models

PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def root(smollm, tmp_path_factory):
    root = tmp_path_factory.mktemp("smollm")
    llama_cpp.convert(smollm, root / "theirs.gguf")
    llama_cpp.quantize(root / "theirs.gguf", root / "theirs-q4.gguf", "q4_k_m")
    refold.convert(smollm, root / "ours-q4.gguf", quant="q4_k_m")
    refold.convert(root / "theirs.gguf", root / "back")
    yield root
    shutil.rmtree(root)


def test_q4_k_m_is_llama_cpps_and_gives_its_text(root):
    ours, theirs = root / "ours-q4.gguf", root / "theirs-q4.gguf"
    llama_cpp.assert_same_tensors(ours, theirs)
    text = llama_cpp.generate(ours, PROMPT)
    assert "Paris" in text
    assert text == llama_cpp.generate(theirs, PROMPT)


def test_the_metadata_is_llama_cpps(root):
    ours, theirs = (open_gguf(locate(root / f"{n}-q4.gguf")).metadata for n in ("ours", "theirs"))
    described = {key for key in theirs if key.startswith("general.")} - ours.keys()
    described |= {
        "general.name",
        "general.finetune",
        "general.basename",
    }  # it reads a folder's name
    for key in theirs.keys() - described - {"tokenizer.ggml.add_space_prefix"}:
        assert ours[key] == theirs[key], key


def test_llama_cpps_bf16_comes_back_bit_for_bit(root, smollm):
    models.assert_same_bits(models.tensors(root / "back"), models.tensors(smollm))
    assert models.torch.equal(models.logits(root / "back"), models.logits(smollm))


def test_the_three_tokenizers_agree(root, smollm):
    original, back = map(models.transformers.AutoTokenizer.from_pretrained, (smollm, root / "back"))
    text = " ".join([*AWKWARD, "<|im_start|>user\nhi <|im_end|> <repo_name>x"])
    expected = original(text).input_ids
    assert llama_cpp.tokenize(root / "ours-q4.gguf", text) == back(text).input_ids == expected
    chat = [{"role": "user", "content": "Hello"}]
    assert back.apply_chat_template(chat).input_ids == original.apply_chat_template(chat).input_ids


def test_diff_calls_q4_k_m_close_and_still_names_planted_faults(root, smollm):
    assert refold.diff(smollm, root / "theirs-q4.gguf").verdict == "close"

    faulty = shutil.copy(root / "theirs-q4.gguf", root / "faulty.gguf")
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(faulty, "r+").tensors}
    gate, up = stored["blk.3.ffn_gate.weight"], stored["blk.3.ffn_up.weight"]
    gate[:], up[:] = up.copy(), gate.copy()
    queries = stored["blk.5.attn_q.weight"]
    queries[:] = queries.reshape(9, 32, 2, -1).swapaxes(1, 2).reshape(queries.shape)
    stored["blk.7.attn_norm.weight"] += np.float32(1)
    queries.flush()
    result = refold.diff(smollm, faulty, only=["model.layers.[3-7].*"])
    assert result.verdict == "different"
    assert {mismatch["name"]: mismatch["kind"] for mismatch in result.mismatches} == {
        "model.layers.3.mlp.gate_proj.weight": "swapped",
        "model.layers.3.mlp.up_proj.weight": "swapped",
        "model.layers.5.self_attn.q_proj.weight": "rotary-order",
        "model.layers.7.input_layernorm.weight": "offset",
    }
