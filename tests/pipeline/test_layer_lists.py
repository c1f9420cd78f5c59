"""A pruned model whose lists by layer kept their old length, which transformers will not load."""

import pytest

import refold
from tests.support import cli, models

FULL, SLIDING = "full_attention", "sliding_attention"


def stale(stock, folder, **changes):
    return models.save(folder, models.tensors(stock), models.config_of(stock) | changes)


@pytest.mark.parametrize("length", [1, 4])
def test_a_list_of_one_kind_is_mended(tiny, tmp_path, length):
    source = stale(tiny("qwen3"), tmp_path / "in", layer_types=[FULL] * length)
    with pytest.raises(Exception, match="layer"):
        models.load(source)
    checked = cli.run("inspect", source, "--check")
    assert (checked.status, "layer_types" in checked.stdout) == (1, True)
    if length > 2:
        assert refold.convert(source, tmp_path / "out", verify=True).mended == ["layer_types"]
        assert models.torch.equal(models.logits(tmp_path / "out"), models.logits(tiny("qwen3")))


@pytest.mark.parametrize("model_type", ["gemma2", "unheard_of"])
def test_any_other_is_refused_until_it_is_set(tiny, tmp_path, model_type):
    kinds = [SLIDING, FULL]
    source = stale(tiny("gemma2"), tmp_path / "in", layer_types=kinds * 2, model_type=model_type)
    with pytest.raises(refold.RefoldError, match="layer_types has 4 items"):
        refold.convert(source, tmp_path / "out")
    with pytest.raises(refold.RefoldError, match="layer_types has 3 items"):
        refold.convert(source, tmp_path / "out", set={"layer_types": [FULL] * 3})
    refold.convert(source, tmp_path / "out", set={"layer_types": kinds})
    assert models.config_of(tmp_path / "out")["layer_types"] == kinds
