"""Configs and names as other writers leave them give the same files as the plain ones."""

import json
import math

import pytest

import refold
from tests.families import checks, tiny, wrapped
from tests.layouts.mlx import engine
from tests.support import cli, llama_cpp, models

ORIGINAL = "original_max_position_embeddings"
_FACTORS = {"short_factor": [1 + n / 16 for n in range(16)], "long_factor": [3.0] * 16}
SCALINGS = {
    "longrope": _FACTORS | {"factor": 1.5},
    "yarn": {"factor": 4.0},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
}


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(models.config_of(folder) | changes))
    return folder


@pytest.mark.parametrize(("kind", "inner"), [("longrope", 256), *((k, 64) for k in SCALINGS)])
def test_an_original_context_that_is_stated_twice(kind, inner, tmp_path):
    rope = SCALINGS[kind] | {"rope_type": kind, "rope_theta": 300.0, ORIGINAL: inner}
    folder = edit_config(
        tiny.save("llama", tmp_path / "hf", head_dim=32, rope_parameters=rope), **{ORIGINAL: 256}
    )
    assert checks.llama_cpp_error("llama", folder, tmp_path / "model.gguf") < checks.BOUND
    refold.convert(folder, tmp_path / "mlx", to="mlx", dtype="f32")
    ids = list(range(3, 500, 13))
    expected = models.logits(tiny.load("llama", folder), [ids])[0]
    assert tiny.error(engine.logits(engine.load(tmp_path / "mlx"), ids), expected) < 1e-3


@pytest.mark.parametrize("name", ["mamba2", "nemotron_h"])
def test_each_spelling_of_an_unlimited_step(name, tmp_path):
    changes = {"n_groups": 1, "layer_norm_epsilon": 1e-5} if name == "mamba2" else {}
    folder = tiny.save(name, tmp_path / "hf", **changes)
    refold.convert(folder, tmp_path / "plain.gguf")
    for limit in (1e308, math.inf, {"__float__": "Infinity"}):
        edit_config(folder, time_step_limit=[0.0, limit])
        refold.convert(folder, tmp_path / "model.gguf", force=True)
        assert (tmp_path / "model.gguf").read_bytes() == (tmp_path / "plain.gguf").read_bytes()
        refold.convert(folder, tmp_path / "mlx", to="mlx", force=True, verify=True)
        assert math.isfinite(engine.logits(engine.load(tmp_path / "mlx"), [3, 4, 5]).sum())
        assert refold.open(folder).config["time_step_limit"][1] >= 1e308


@pytest.mark.parametrize("times", [1, 3])
def test_the_nested_names_of_transformers_5_4(times, tmp_path):
    plain = tiny.listed("WRAPPED")["qwen3_5"].save(tmp_path / "plain")
    refold.convert(plain, tmp_path / "nested")
    tensors = {
        name.replace("language_model.", "language_model." * times).replace(
            "model.visual.", "model.language_model.visual."
        ): tensor
        for name, tensor in models.tensors(plain).items()
    }
    nested = models.save(tmp_path / "nested", tensors, models.config_of(plain))
    assert "5.4" in cli.run("inspect", nested, "--check").stderr
    for folder in (plain, nested):
        refold.convert(folder, folder.with_suffix(".gguf"))
    for part in ("", "mmproj-"):
        llama_cpp.assert_same_tensors(*(tmp_path / f"{part}{n}.gguf" for n in ("nested", "plain")))
    refold.convert(nested, tmp_path / "copy")
    assert models.tensors(tmp_path / "copy").keys() == models.tensors(plain).keys()
    wrapped.load(tmp_path / "copy")


def test_a_size_of_experts_that_the_class_never_reads(tmp_path):
    folder = edit_config(tiny.save("mixtral", tmp_path / "hf"), moe_intermediate_size=32)
    assert checks.llama_cpp_error("mixtral", folder, tmp_path / "model.gguf") < checks.BOUND
