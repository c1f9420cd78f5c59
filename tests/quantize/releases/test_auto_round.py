"""AutoRound's releases: the library's own exports, and in CI tensors from AutoGPTQ's packer."""

import pytest

import refold
from tests.layouts.gguf import home_made
from tests.quantize.releases import quantizers as made
from tests.quantize.releases.quantizers import random, save_module, torch
from tests.support import models

SCHEME = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}


@pytest.mark.parametrize(
    "packing", [{"packing_format": "auto_round:auto_gptq"}, {"backend": "auto"}]
)
def test_a_module_with_its_own_settings_decodes(tmp_path, packing):
    parts, weight = made.gptq(random(96, 192), bits=8, size=64)
    del parts["g_idx"]
    extra = {"net.0.proj": {"bits": 8, "group_size": 64}, "head": {"bits": 16, "data_type": "fp"}}
    source = save_module(tmp_path / "in", parts, SCHEME | packing | {"extra_config": extra})
    refold.convert(source, tmp_path / "out", dtype="f32")
    models.assert_same_bits(models.tensors(tmp_path / "out"), {"net.0.proj.weight": weight})


@pytest.mark.parametrize(
    "setting",
    [{"data_type": "nv_fp"}, {"packing_format": "auto_round:mlx"}, {"rotation_config": {"a": 1}}],
)
def test_what_is_not_plain_integers_is_refused_by_name(tmp_path, setting):
    source = save_module(tmp_path / "in", made.gptq(random(96, 192))[0], SCHEME | setting)
    with pytest.raises(refold.RefoldError, match=f"cannot decode auto-round with {min(setting)}"):
        refold.convert(source, tmp_path / "out", dtype="f32")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("auto-round")
    models.save_tiny(folder / "in", "llama", num_hidden_layers=1, vocab_size=600, **SIZES)
    home_made.save_bpe(folder / "in")
    made.run_export("export_with_auto_round.py", folder / "in", folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ["symmetric", "asymmetric"])
def test_an_export_decodes_to_auto_rounds_weights(exports, tmp_path, name):
    refold.convert(exports / name, tmp_path / "out", dtype="f16", verify=True)
    decoded, expected = models.tensors(tmp_path / "out"), torch.load(exports / f"{name}.pt")
    assert len(expected) == 6
    torch.testing.assert_close({key: decoded[key] for key in expected}, expected, atol=0, rtol=0)
    models.load(tmp_path / "out")


@pytest.mark.slow
def test_an_export_in_awqs_packing_decodes_to_autoawqs_weights(exports, tmp_path):
    refold.convert(exports / "awq", tmp_path / "out", dtype="f16")
    stored, decoded = models.tensors(exports / "awq"), models.tensors(tmp_path / "out")
    decode = made.library_file("awq/utils/packing_utils.py").dequantize_gemm
    for module, size in (("mlp.down_proj", 64), ("mlp.up_proj", 32)):
        parts = (
            stored[f"model.layers.0.{module}.{leaf}"] for leaf in ("qweight", "qzeros", "scales")
        )
        assert torch.equal(decoded[f"model.layers.0.{module}.weight"], decode(*parts, 4, size).T)
