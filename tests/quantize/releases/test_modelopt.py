"""Releases that NVIDIA ModelOpt exported, against its own decoders."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import refold
from tests.quantize.releases.quantizers import integers, random, save_module, torch
from tests.support import models, oracles

RECIPES = (
    *("FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    *("MXFP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG", "W4A8_NVFP4_FP8_CFG", "MXFP4_DEFAULT_CFG"),
)
SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 8}
SETTINGS = "hf_quant_config.json"


@pytest.fixture(scope="module")
def source(tiny):
    return tiny("llama", **SIZES, num_key_value_heads=4, num_hidden_layers=1)


@pytest.fixture(scope="module")
def exports(source, tmp_path_factory):
    library = oracles.file(oracles.ROOT / ".oracles" / "modelopt" / "modelopt").parent
    folder, program = tmp_path_factory.mktemp("modelopt"), "export_with_modelopt.py"
    subprocess.run(
        [sys.executable, Path(__file__).with_name(program), source, folder, *RECIPES],
        env=os.environ | {"PYTHONPATH": str(library)},
        check=True,
    )
    return folder


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_export_decodes_to_modelopts_weights(exports, tmp_path, recipe):
    refold.convert(exports / recipe, tmp_path / "out", dtype="f32", verify=True)
    expected = torch.load(exports / f"{recipe}.pt")
    assert models.tensors(exports / recipe).keys() > expected.keys()
    torch.testing.assert_close(models.tensors(tmp_path / "out"), expected, atol=0, rtol=0)
    assert "quantization_config" not in models.config_of(tmp_path / "out")
    assert not (tmp_path / "out" / SETTINGS).exists()


@pytest.mark.parametrize("recipe", ["FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG"])
def test_a_model_is_quantized_like_its_export(exports, source, tmp_path, recipe):
    report = refold.convert(source, tmp_path / "out", quant="base", base=exports / recipe)
    assert any("activation scales" in line for line in report.warnings)
    models.assert_same_bits(models.tensors(tmp_path / "out"), models.tensors(exports / recipe))
    assert (tmp_path / "out" / SETTINGS).read_text() == (exports / recipe / SETTINGS).read_text()


def test_an_older_export_states_its_scheme_only_in_a_file(exports, tmp_path):
    source = shutil.copytree(exports / "NVFP4_DEFAULT_CFG", tmp_path / "in")
    config = models.config_of(source)
    del config["quantization_config"]
    (source / "config.json").write_text(json.dumps(config))
    assert refold.diff(source, exports / "NVFP4_DEFAULT_CFG").verdict == "identical"
    refold.convert(source, tmp_path / "copy", max_shard_size="100kB")
    models.assert_same_bits(models.tensors(tmp_path / "copy"), models.tensors(source))
    assert models.config_of(tmp_path / "copy", SETTINGS) == models.config_of(source, SETTINGS)


@pytest.mark.parametrize(
    ("algorithm", "says"), [("W4A16_AWQ", "w4a16_awq"), ("MIXED_PRECISION", "packed integers")]
)
def test_packed_integers_are_not_taken_for_nvfp4(tmp_path, algorithm, says):
    parts = {"weight": integers(0, 256, 8, 16, dtype=torch.uint8), "weight_scale": random(8, 2)}
    save_module(tmp_path / "in", parts, {"quant_method": "modelopt", "quant_algo": algorithm})
    with pytest.raises(refold.RefoldError, match=says):
        refold.convert(tmp_path / "in", tmp_path / "out", dtype="bf16")
