"""Folders that sentence-transformers saved, judged by that library and by llama.cpp."""

import shutil

import pytest

import refold
from refold.spellings.heads import NONE
from tests.families import heads, tiny
from tests.layouts.gguf import home_made
from tests.support import llama_cpp, models
from tests.support.models import torch

GEMMA = {"use_bidirectional_attention": True, "sliding_window": 6}


def save(sbert, root, name, mode, widths=(), activation=None, chat=False, **changes):
    modules = sbert.sentence_transformer.modules
    base = heads.save(name, NONE, root / "base", **changes)
    if not chat:
        home_made.save_bpe(base, chat_template=None)
    first = modules.Transformer(str(base))
    first.tokenizer.pad_token = first.tokenizer.eos_token
    sizes = zip((256, *widths), widths, strict=False)
    dense = [modules.Dense(a, b, bias=False, activation_function=activation) for a, b in sizes]
    every = [first, modules.Pooling(256, mode), *dense, modules.Normalize()]
    embedder = sbert.SentenceTransformer(modules=every, prompts={"query": "find: "}, device="cpu")
    embedder.float().save(str(root / "hf"), create_model_card=False)
    return root / "hf"


def encode(sbert, folder, **options):
    embedder = sbert.SentenceTransformer(str(folder), device="cpu").float()
    return embedder.encode(tiny.PROMPT, convert_to_tensor=True, **options)


@pytest.mark.parametrize(
    ("name", "mode", "widths", "changes"),
    [
        ("bert", "cls", (), {}),
        ("nomic_bert", "mean", (), {}),
        ("qwen3", "lasttoken", (), {}),
        ("gemma3_text", "mean", (512, 256), GEMMA),
    ],
)
def test_an_embedder_gives_the_same_vector_in_llama_cpp_and_back(
    sbert, tmp_path, name, mode, widths, changes
):
    folder, gguf = save(sbert, tmp_path, name, mode, widths, **changes), tmp_path / "model.gguf"
    assert refold.convert(folder, gguf, verify=True).warnings == []
    actual = heads.embed(gguf)
    assert tiny.error(actual / actual.norm(), encode(sbert, folder)) < heads.BOUND
    refold.convert(gguf, tmp_path / "back", verify=True)
    back, original = (encode(sbert, f, prompt_name="query") for f in (tmp_path / "back", folder))
    torch.testing.assert_close(back, original)
    assert refold.diff(folder, gguf).passed
    heads.assert_copies_change_nothing(gguf)


@pytest.fixture(scope="module")
def gemma(sbert, tmp_path_factory):
    root = tmp_path_factory.mktemp("gemma")
    folder = save(sbert, root, "gemma3_text", "mean", (512, 256), **GEMMA)
    refold.convert(folder, root / "model.gguf")
    return folder, root / "model.gguf"


def test_dense_modules_are_quantized_and_come_back(sbert, gemma):
    folder, gguf = gemma
    assert llama_cpp.metadata(gguf)["general.architecture"][1] == "gemma-embedding"
    heads.assert_types_are_llama_quantizes(folder, gguf)
    assert encode(sbert, gguf.with_name("decoded")) @ encode(sbert, folder) > 0.9


def test_diff_sees_another_dense_matrix_and_another_pooling(gemma, tmp_path):
    folder, gguf = gemma
    other = shutil.copytree(folder, tmp_path / "other")
    weights = models.tensors(other / "3_Dense")
    models.save(other / "3_Dense", {name: tensor.flip(0) for name, tensor in weights.items()})
    (other / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    report = refold.diff(other, gguf)
    assert [mismatch["name"] for mismatch in report.mismatches] == ["3_Dense/linear.weight"]
    assert report.config == [{"key": "pooling", "a": ["cls"], "b": ["mean"]}]


@pytest.mark.parametrize(
    ("mode", "widths", "activation", "cause"),
    [
        ("max", (), None, "cannot pool by max"),
        ("mean", (64,), None, "no place for the module in 2_Dense"),
        ("mean", (256,), torch.nn.Tanh(), "no place for the module in 2_Dense"),
    ],
)
def test_what_llama_cpp_cannot_do_is_refused(sbert, tmp_path, mode, widths, activation, cause):
    folder, gguf = save(sbert, tmp_path, "bert", mode, widths, activation), tmp_path / "model.gguf"
    with pytest.raises(refold.RefoldError, match=cause) as refusal:
        refold.convert(folder, gguf)
    refold.convert(folder, gguf, verify=True, accept=refusal.value.accept)
    assert refold.diff(folder, gguf).passed == (not widths)
    if not widths:
        refold.convert(gguf, tmp_path / "back")
        torch.testing.assert_close(encode(sbert, tmp_path / "back"), encode(sbert, folder))


def test_a_chat_template_that_only_sentence_transformers_applies_is_refused(sbert, tmp_path):
    folder = save(sbert, tmp_path, "qwen3", "lasttoken", chat=True)
    with pytest.raises(refold.RefoldError, match="--accept chat_template"):
        refold.convert(folder, tmp_path / "model.gguf")


def test_an_average_takes_in_the_dense_modules(sbert, tmp_path):
    first = save(sbert, tmp_path, "bert", "mean", (64,))
    second = sbert.SentenceTransformer(str(first), device="cpu")
    second[2].linear.weight.data.normal_()
    second.save(str(tmp_path / "second"), create_model_card=False)
    refold.convert(first, tmp_path / "out", average=tmp_path / "second", verify=True)
    a, b, mean = (
        sbert.SentenceTransformer(str(folder), device="cpu")[2].linear.weight
        for folder in (first, tmp_path / "second", tmp_path / "out")
    )
    assert torch.equal(mean, (a + b) / 2)
