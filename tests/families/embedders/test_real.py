"""Released encoders."""

import shutil
from pathlib import Path

import pytest

import refold
from tests.families import heads
from tests.support import llama_cpp, models, oracles, sparse
from tests.support.models import torch, transformers

TEXT = "Où est la bibliothèque? The quick brown fox jumps over 333 lazy dogs."


def downloaded(name):
    folder = oracles.hub_model(name)
    if (folder / "modules.json").exists():
        oracles.module("huggingface_hub").hf_hub_download(name, "1_Pooling/config.json")
    return Path(folder)


def ids_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)


def cosine(a, b):
    return float(torch.cosine_similarity(a, b, -1).min())


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_minilm(sbert, scratch):
    folder, gguf = downloaded("sentence-transformers/all-MiniLM-L6-v2"), scratch / "model.gguf"
    assert refold.convert(folder, gguf, verify=True).warnings == []
    mean = heads.output(heads.load(folder), ids_of(folder)).mean(0)
    assert cosine(heads.embed(gguf, prompt=TEXT), mean) > 0.9999
    refold.convert(gguf, scratch / "back")
    heads.load(scratch / "back")
    back, original = (sbert.SentenceTransformer(str(f)) for f in (scratch / "back", folder))
    assert back.max_seq_length == original.max_seq_length == 256
    torch.testing.assert_close(back.encode(TEXT), original.encode(TEXT))
    refold.convert(folder, scratch / "q8_0.gguf", quant="q8_0")
    assert cosine(heads.embed(scratch / "q8_0.gguf", prompt=TEXT), mean) > 0.999


def test_xlm_roberta(scratch):
    folder, gguf = downloaded("FacebookAI/xlm-roberta-base"), scratch / "model.gguf"
    refold.convert(folder, gguf)
    expected = heads.output(transformers.AutoModel.from_pretrained(folder), ids_of(folder))
    actual = heads.embed(gguf, "--pooling", "none", prompt=TEXT).reshape(expected.shape)
    assert cosine(actual, expected) > 0.9999
    # All of its vectors point nearly one way, so the cosine alone would say little.
    assert cosine(actual - expected.mean(0), expected - expected.mean(0)) > 0.999
    refold.convert(gguf, scratch / "back")
    back = heads.output(heads.load(scratch / "back"), ids_of(scratch / "back"))
    torch.testing.assert_close(back, expected, atol=1e-4, rtol=0)


def test_a_cross_encoder(scratch):
    folder, gguf = downloaded("cross-encoder/ms-marco-MiniLM-L6-v2"), scratch / "model.gguf"
    with pytest.raises(refold.RefoldError, match="gives every token the type 0"):
        refold.convert(folder, gguf)
    refold.convert(folder, gguf, verify=True, accept="type_vocab_size")
    expected = heads.output(heads.load(folder), ids_of(folder))
    torch.testing.assert_close(heads.embed(gguf, prompt=TEXT)[:1], expected, atol=0.01, rtol=0)
    refold.convert(gguf, scratch / "back")
    assert refold.diff(folder, scratch / "back").verdict == "identical"
    assert llama_cpp.metadata(gguf)["bert.pooling_type"][1] == 4


@pytest.mark.parametrize(
    ("name", "tensors", "warning"),
    [("acge-text-embedding", 391, "lists 2_Dense"), ("bge-reranker-v2-m3", 393, "no tokenizer")],
)
def test_a_real_config_is_planned(real, tmp_path, name, tensors, warning):
    folder = shutil.copytree(real / name, tmp_path / "hf")
    kind = getattr(transformers, models.config_of(folder)["architectures"][0])
    with torch.device("meta"):
        state = kind(transformers.AutoConfig.from_pretrained(folder)).state_dict()
    shapes = {key: ("BF16", tensor.shape) for key, tensor in state.items()}
    sparse.write_sparse(folder / "model.safetensors", shapes)
    assert len(refold.open(folder, to="gguf", accept="modules")) == len(shapes) == tensors
    options = {"quant": "q4_k_m", "dry_run": True, "accept": "modules"}
    report = refold.convert(folder, tmp_path / "model.gguf", **options)
    assert any(warning in text for text in report.warnings)
