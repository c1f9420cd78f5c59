"""Tensors whose inputs a GGUF stores otherwise than `hf`: for each head, or in another order."""

import numpy as np
import pytest

import refold
from refold.model.mapping.assembly import Entry
from refold.model.options import Options
from refold.model.roles import Key
from refold.pipeline.reading import open_source, read_content, start_job
from refold.quantize.policy import TypePolicy
from tests.families import tiny
from tests.layouts.gguf.sketches import write_imatrix
from tests.quantize.conftest import collect
from tests.quantize.test_imatrix import entries_of, without
from tests.support import libggml, llama_cpp
from tests.support.files import contents

K_B, V_B = "blk.0.attn_k_b.weight", "blk.0.attn_v_b.weight"
SSM_OUT = "blk.0.ssm_out.weight"
SIZES = {
    # Square on purpose, so that no shape tells the inputs of `attn_k_b` from the latent.
    "deepseek_v3": {"qk_nope_head_dim": 64, "num_nextn_predict_layers": 0},
    "qwen3_5_text": {},
    "granitemoehybrid": {},  # llama.cpp has several architectures for it
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """For each family: its folder, its GGUF, and the matrix that llama-imatrix collects on it."""
    files = {}
    for name, sizes in SIZES.items():
        root = tmp_path_factory.mktemp(name)
        folder, model = tiny.save(name, root / "hf", **sizes), root / "bf16.gguf"
        refold.convert(folder, model)
        files[name] = folder, model, collect(model, root / "imatrix.gguf")
    return files


def importance_by_roles(folder, matrix, *keys):
    job = start_job(Options(imatrix=matrix))
    model = read_content(open_source(folder, job))
    entry = Entry("its.own.name", model.tensors[keys[0]], keys)
    return TypePolicy(model, job, "any").importance(entry).array()


@pytest.mark.parametrize(
    ("family", "tensor"),
    [("deepseek_v3", K_B), ("qwen3_5_text", SSM_OUT), ("granitemoehybrid", SSM_OUT)],
)
@pytest.mark.parametrize("quant", ["q4_k_m", "iq4_nl"])
def test_an_hf_source_gives_llama_quantizes_file(family, tensor, quant, made, tmp_path):
    (folder, model, matrix), ours = made[family], tmp_path / "ours.gguf"
    refold.convert(folder, ours, quant=quant, imatrix=matrix)
    theirs = llama_cpp.quantize(model, tmp_path / "theirs.gguf", quant, "--imatrix", matrix)
    llama_cpp.assert_same_tensors(ours, theirs)
    unweighted = refold.open(folder, to="gguf", quant=quant)[tensor].packed
    assert llama_cpp.tensors(ours)[tensor][2] != unweighted.tobytes()


def test_reordered_inputs_get_the_weights_that_transformers_sees(made):
    folder, model, matrix = made["qwen3_5_text"]
    tokens = llama_cpp.tokenize(model, matrix.with_name("text.txt").read_text())[:64]
    loaded, seen = tiny.load("qwen3_5_text", folder), []
    projection = loaded.model.layers[0].linear_attn.out_proj
    projection.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    chunks = tiny.torch.tensor(tokens).reshape(2, 32)
    chunks[:, 0] = tokens[0]  # llama-imatrix begins each chunk with the first token
    loaded(chunks)
    expected = seen[0].square().mean((0, 1))
    assert tiny.error(importance_by_roles(folder, matrix, Key("lin_o", 0)), expected) < 0.02
    assert tiny.error(np.divide(*entries_of(matrix)[SSM_OUT]), expected) > 0.5


def test_the_latent_gets_the_mean_of_the_heads(made):
    folder, _, matrix = made["deepseek_v3"]
    by_head = np.divide(*entries_of(matrix)[V_B]).reshape(8, 64)
    found = importance_by_roles(folder, matrix, Key("k_up", 0), Key("v_up", 0))
    assert np.allclose(found, by_head.mean(axis=0))


def test_an_older_matrix_of_the_latent_weighs_only_what_takes_the_latent(made, tmp_path):
    folder, model, matrix = made["deepseek_v3"]
    latent = np.random.default_rng(0).lognormal(0, 1.5, (1, 64)).astype(np.float32)
    older = without("attn_k_b")(without("attn_v_b")(entries_of(matrix)))
    older |= {f"blk.{n}.attn_kv_b.weight": (latent, np.ones((1, 1), np.float32)) for n in (0, 1)}
    older = write_imatrix(tmp_path / "older.gguf", older)
    ours, plain = refold.open(folder, to="gguf", quant="q4_0", imatrix=older), refold.open(model)
    for name, weights in ((V_B, latent[0]), (K_B, None)):
        expected = libggml.quantize(
            "Q4_0", np.asarray(plain[name], np.float32).reshape(-1, 64), weights
        )
        assert ours[name].packed.tobytes() == expected.tobytes()


def test_a_multimodal_model_takes_its_language_models_matrix(tmp_path):
    folder, model = tiny.listed("WRAPPED")["qwen3_5_moe"].save(tmp_path / "hf"), tmp_path / "m.gguf"
    refold.convert(folder, model)
    matrix, ours = collect(model, tmp_path / "imatrix.gguf"), tmp_path / "ours" / "m.gguf"
    theirs = llama_cpp.quantize(model, tmp_path / "theirs.gguf", "q4_k_m", "--imatrix", matrix)
    size = refold.convert(folder, ours, quant="q4_k_m", imatrix=matrix).bytes
    llama_cpp.assert_same_tensors(ours, theirs)
    llama_cpp.assert_same_tensors(ours.with_name("mmproj-m.gguf"), tmp_path / "mmproj-m.gguf")
    for source in (folder, model):
        fitted = tmp_path / f"from-{source.stem}"
        refold.convert(source, fitted / "m.gguf", fit=size, imatrix=matrix)
        assert len(files := contents(fitted)) == 2
        assert 0.98 * size < sum(map(len, files.values())) <= size
    int4 = {"quant": "int4", "experts": "split", "set": {"group_size": 32}}
    reports = [
        refold.convert(folder, tmp_path / f"int4-{number}", imatrix=given, **int4)
        for number, given in enumerate((matrix, None))
    ]
    assert not [text for text in reports[0].warnings if "imatrix" in text]
    assert contents(tmp_path / "int4-0") != contents(tmp_path / "int4-1")


def test_a_matrix_of_fused_experts_weighs_gate_and_up_alike(made, tmp_path):
    folder, _, matrix = made["deepseek_v3"]
    entries = without("ffn_up_exps")(entries_of(matrix))
    entries = {name.replace("gate_exps", "gate_up_exps"): entry for name, entry in entries.items()}
    assert "blk.1.ffn_gate_up_exps.weight" in entries
    fused = write_imatrix(tmp_path / "fused.gguf", entries)
    for name, each in (("split", matrix), ("joined", fused)):
        refold.convert(folder, tmp_path / f"{name}.gguf", quant="q2_k_s", imatrix=each)
    llama_cpp.assert_same_tensors(tmp_path / "joined.gguf", tmp_path / "split.gguf")
