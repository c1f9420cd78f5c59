"""`refold imatrix`, judged by llama-imatrix and llama-quantize."""

import json

import numpy as np
import pytest

import refold
from tests.families import tiny
from tests.support import adapters, cli, llama_cpp, oracles, worker

gguf = oracles.module("gguf")
SMALL = {"max_position_embeddings": 128}


def read(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(
    "name",
    [
        *("llama", "qwen3_moe"),
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("gpt2", "phi3", "gemma2", "qwen3_5_text", "llama4_text", "jamba")
        ),
    ],
)
def test_it_is_llama_imatrixs_on_the_same_tokens(name, model, tmp_path):
    source, (text, f32) = model(name), (tmp_path / "text", tmp_path / "f32.gguf")
    text.write_text(worker.prose(1800), "utf-8")
    report = refold.imatrix(source, tmp_path / "ours.gguf", text=text)
    ours = gguf.GGUFReader(tmp_path / "ours.gguf")
    size, count = (ours.fields[f"imatrix.chunk_{key}"].contents() for key in ("size", "count"))
    assert count > 1 and report.tokens == size * count
    refold.convert(source, f32, dtype="f32")
    flags = ("-c", size, "-b", size, "-t", 1, "-fit", "off", "--process-output", "-fa", "off")
    flags += ("-ctk", "f32", "-ctv", "f32")
    llama_cpp.run("llama-imatrix", "-m", f32, "-f", text, "-o", tmp_path / "theirs.gguf", *flags)
    ours, theirs = read(tmp_path / "ours.gguf"), read(tmp_path / "theirs.gguf")
    assert {key for key in ours if "token_embd" not in key} == theirs.keys()
    for key, expected in theirs.items():
        assert ours[key].squeeze().shape == expected.squeeze().shape, key
        assert np.linalg.norm(ours[key] - expected) < 0.01 * np.linalg.norm(expected), key


def test_llama_quantize_and_refold_make_the_same_tensors_of_it(model, text, tmp_path):
    source = model("llama", tie_word_embeddings=True)
    matrix, whole = tmp_path / "imatrix.gguf", tmp_path / "bf16.gguf"
    result = cli.run("imatrix", source, matrix, "--text", text, "--tokens", 384, "--json").json
    assert (result["tokens"], result["entries"]) == (384, 2 * 7 + 1)
    assert str(text.parent).encode() not in matrix.read_bytes()
    refold.convert(source, whole)
    refold.convert(source, tmp_path / "ours.gguf", quant="q2_k_s", imatrix=matrix)
    llama_cpp.quantize(whole, tmp_path / "theirs.gguf", "Q2_K_S", "--imatrix", matrix)
    llama_cpp.assert_same_tensors(tmp_path / "ours.gguf", tmp_path / "theirs.gguf")


def test_any_source_gives_the_same_and_an_adapter_counts(model, text, tmp_path):
    def collect(source, **options):
        refold.imatrix(source, tmp_path / "m.gguf", text=text, tokens=256, force=True, **options)
        return np.concatenate([each.ravel() for each in read(tmp_path / "m.gguf").values()])

    source = model("llama", **SMALL)
    adapters.train(tiny.load("llama", source), tmp_path / "lora", target_modules=["v_proj"])
    refold.convert(source, tmp_path / "merged", lora=tmp_path / "lora", dtype="f32")
    refold.convert(tmp_path / "merged", tmp_path / "merged.gguf")
    merged = collect(source, lora=tmp_path / "lora")
    assert not np.allclose(collect(source), merged, rtol=0.01)
    np.testing.assert_allclose(collect(tmp_path / "merged.gguf"), merged, rtol=1e-3)


def test_json_lines_and_a_windows_file_give_the_plain_texts_matrix(model, tmp_path):
    documents = [worker.prose(1000), "Second\nline " * 20]
    forms = {
        "plain.txt": "\n\n".join(documents).encode(),
        "windows.txt": "\n\n".join(documents).replace("\n", "\r\n").encode("utf-8-sig"),
        "records": "".join(json.dumps({"id": 1, "text": d}) + "\r\n" for d in documents).encode(),
    }
    found = []
    for name, data in forms.items():
        (tmp_path / name).write_bytes(data)
        refold.imatrix(model("llama", **SMALL), tmp_path / f"{name}.gguf", text=tmp_path / name)
        found.append(read(tmp_path / f"{name}.gguf")["output.weight.in_sum2"].tolist())
    assert found[0] == found[1] == found[2]


def test_it_replaces_nothing_unasked_and_never_its_inputs(model, text, tmp_path):
    (path := tmp_path / "old.gguf").write_text("old")
    assert "--force" in cli.run("imatrix", model("llama"), path, "--text", text).stderr
    for place in (text, model("llama") / "model.safetensors", tmp_path):
        assert cli.run("imatrix", model("llama"), place, "--text", text, "--force").status == 2
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
