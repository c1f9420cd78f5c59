"""A real model, quantized by each library, decoded by refold, and run."""

import shutil

import pytest

import refold
from tests.quantize.releases import quantizers as made
from tests.quantize.releases.quantizers import torch, transformers
from tests.support import llama_cpp, models

PROMPT = "The capital of France is"


def by_compressed_tensors(source, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    weights = {"num_bits": 4, "group_size": 32, "symmetric": False}
    compressor = made.compress(model, folder, {"a": {"targets": ["Linear"], "weights": weights}})
    compressor.decompress_model(model)
    for module in model.modules():
        module.quantization_enabled = False  # or each pass would round the weights again
    return model


def by_bitsandbytes(source, folder):
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return made.bitsandbytes_model(source, folder, load_in_4bit=True, **settings)


@pytest.mark.parametrize("quantize", [by_compressed_tensors, by_bitsandbytes])
def test_logits_and_llama_cpp(tmp_path, smollm, quantize):
    release = tmp_path / "release"
    reference = quantize(smollm, release).float()
    for file in smollm.glob("tokenizer*"):
        shutil.copy(file, release)
    refold.convert(release, tmp_path / "out", dtype="bf16")
    assert torch.equal(models.logits(tmp_path / "out"), models.logits(reference))

    refold.convert(release, tmp_path / "model.gguf")
    tokens, scores = llama_cpp.logits(tmp_path / "model.gguf", PROMPT)
    expected = models.logits(reference, [tokens])[0]
    error = (torch.tensor(scores) - expected).norm() / expected.norm()
    assert error < 0.05  # llama.cpp rounds to BF16; the unquantized model is 0.26 or more away
    shutil.rmtree(tmp_path)
