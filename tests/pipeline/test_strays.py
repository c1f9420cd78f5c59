"""A known family with a tensor that it does not have."""

import pytest

import refold
from tests.support import cli, models
from tests.support.models import torch

STRAYS = {"v_head.summary.weight": (1, 96), "model.layers.1.mlp.probe.weight": (7, 96)}


@pytest.fixture(params=["qwen3", "mixtral"])
def source(request, tiny, tmp_path):
    stock = tiny(request.param)
    more = {name: torch.randn(shape).bfloat16() for name, shape in STRAYS.items()}
    return models.save(tmp_path / "in", models.tensors(stock) | more, models.config_of(stock))


def test_it_is_inspected_cast_and_resharded_with_them(source, tmp_path):
    listed = cli.run("inspect", source, "--json").json["tensors"]
    assert {tensor["name"] for tensor in listed} >= STRAYS.keys()
    report = refold.convert(source, tmp_path / "out", dtype="f32", max_shard_size="200kB")
    expected = {name: tensor.float() for name, tensor in models.tensors(source).items()}
    models.assert_same_bits(models.tensors(tmp_path / "out"), expected)
    assert any("v_head.summary.weight" in warning for warning in report.warnings)


def test_another_layout_names_them_and_the_flag_that_drops_them(source, tmp_path):
    with pytest.raises(refold.RefoldError, match=r"(?s)probe\.weight.*--drop"):
        refold.convert(source, tmp_path / "out.gguf")
    report = refold.convert(source, tmp_path / "out.gguf", drop=["v_head.*", "*.probe.*"])
    assert any("v_head" in step for step in report.lossy)


def test_layers_beyond_the_config_pass_only_in_a_plain_copy(tiny, tmp_path):
    stock = tiny("llama")
    config = models.config_of(stock) | {"num_hidden_layers": 1}
    source = models.save(tmp_path / "in", models.tensors(stock), config)
    refold.convert(source, tmp_path / "copy")
    for change in ({"dtype": "f32"}, {"quant": "fp8-channel"}):
        with pytest.raises(refold.RefoldError, match="--set num_hidden_layers=2"):
            refold.convert(source, tmp_path / "out", **change)
    refold.convert(source, tmp_path / "out", dtype="f32", set={"num_hidden_layers": 2})
    assert torch.equal(models.logits(tmp_path / "out"), models.logits(stock))
    models.save(source, models.tensors(stock), config | {"num_nextn_predict_layers": 1})
    refold.convert(source, tmp_path / "mtp", dtype="f32")
