"""Precision maps, importance matrices and `--fit` in MLX, and the verdicts on what they give."""

import numpy as np
import pytest

import refold
from tests.families import tiny
from tests.layouts.mlx import engine
from tests.quantize.conftest import collect
from tests.support import models

IDS = list(range(3, 300, 23))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlx") / "hf"
    return tiny.save("qwen3_moe", folder, moe_intermediate_size=128)


@pytest.fixture(scope="module")
def matrix(source):
    refold.convert(source, source.with_name("model.gguf"))
    return collect(source.with_name("model.gguf"), source.with_name("imatrix.gguf"))


def test_a_precision_map_gives_modules_their_own_settings(source, tmp_path):
    rules = tmp_path / "map.yaml"
    rules.write_text(
        "version: 1\nrules:\n- {group: experts, type: q3g32}\n- {role: v, type: mxfp8}\n"
        "- {role: o, type: bf16}\n"
    )
    refold.convert(source, tmp_path / "out", to="mlx", quant="q6", precision=rules, verify=True)
    layer = engine.utils.load_model(tmp_path / "out")[0].layers[1]
    modules = (layer.mlp.switch_mlp.up_proj, layer.self_attn.v_proj, layer.self_attn.q_proj)
    forms = [(module.mode, module.bits, module.group_size) for module in modules]
    assert forms == [("affine", 3, 32), ("mxfp8", 8, 32), ("affine", 6, 64)]
    assert "scales" not in layer.self_attn.o_proj
    refold.convert(tmp_path / "out", tmp_path / "back", dtype="f32")
    expected = models.logits(tmp_path / "back", [IDS])[0]
    assert tiny.error(engine.logits(engine.load(tmp_path / "out"), IDS), expected) < 1e-4


def test_a_matrix_lowers_the_error_in_the_same_bytes(source, matrix, tmp_path):
    name, errors, sizes = "model.layers.1.self_attn.q_proj", [], []
    exact = np.array(engine.tensors_in(source)[f"{name}.weight"].astype(engine.mx.float32))
    for out, imatrix in ((tmp_path / "plain", None), (tmp_path / "searched", matrix)):
        refold.convert(source, out, to="mlx", quant="q3", imatrix=imatrix, verify=True)
        stored = engine.tensors_in(out)
        planes = (stored[f"{name}.{plane}"] for plane in ("weight", "scales", "biases"))
        values = engine.mx.dequantize(*planes, bits=3).astype(engine.mx.float32)
        errors.append(np.square(np.array(values) - exact).sum())
        sizes.append((out / "model.safetensors").stat().st_size)
        assert refold.diff(source, out).verdict == "close"
    assert sizes[0] == sizes[1] and errors[1] < 0.85 * errors[0]


def test_a_fit_stays_within_its_size_and_loads(source, matrix, tmp_path):
    refold.convert(source, tmp_path / "out", to="mlx", imatrix=matrix, fit="2MB", verify=True)
    assert 1.9e6 < sum(file.stat().st_size for file in (tmp_path / "out").iterdir()) <= 2e6
    refold.convert(tmp_path / "out", tmp_path / "back", dtype="f32")
    expected = models.logits(tmp_path / "back", [IDS])[0]
    assert tiny.error(engine.logits(engine.load(tmp_path / "out"), IDS), expected) < 1e-4


def test_a_flipped_weight_is_a_difference(source, tmp_path):
    tensors, name = models.tensors(source), "model.layers.1.self_attn.o_proj.weight"
    tensors[name].view(-1)[tensors[name].abs().argmax()] *= -1
    damaged = models.save(tmp_path / "damaged", tensors, models.config_of(source))
    refold.convert(damaged, tmp_path / "out", to="mlx", quant="q4")
    assert [found["name"] for found in refold.diff(source, tmp_path / "out").mismatches] == [name]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act is .gelu. and would be"),
        ("gpt2", {"n_inner": 320}, "intermediate_size"),
        ("bloom", {}, "cannot hold a bloom model"),
    ],
)
def test_a_model_that_mlx_lm_would_take_for_another_is_refused(name, changes, cause, tmp_path):
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(tiny.save(name, tmp_path / "hf", **changes), tmp_path / "out", to="mlx")
