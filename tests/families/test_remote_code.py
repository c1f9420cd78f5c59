"""A checkpoint with code of its own and a stock `model_type` keeps the jobs that need no roles."""

import pytest

import refold
from tests.families import tiny
from tests.support import cli, models
from tests.support.models import torch

_OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}}
CHANGES = {
    "names": lambda t, c: ({n.replace("mlp.", "ffn."): v for n, v in t.items()}, c),
    "shapes": lambda t, c: ({n: v[:7] if "q_norm" in n else v for n, v in t.items()}, c),
    "no norms": lambda t, c: ({n: v for n, v in t.items() if "k_norm" not in n}, c),
    "config": lambda t, c: (t, c | {"intermediate_size": [512, 512]}),
}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tiny.save("olmo2", tmp_path_factory.mktemp("remote") / "hf")
    return models.tensors(folder), models.config_of(folder) | _OWN_CODE


@pytest.mark.parametrize("change", CHANGES)
def test_it_is_inspected_resharded_cast_and_compared_by_name(stock, tmp_path, change):
    tensors, config = CHANGES[change](*stock)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    folder = models.save(tmp_path / "own", tensors, config)
    assert cli.run("inspect", folder, "--json").json["family"] is None

    report = refold.convert(folder, tmp_path / "shards", max_shard_size="1MB", verify=True)
    assert any("travel by name" in text for text in report.warnings)
    models.assert_same_bits(models.tensors(tmp_path / "shards"), tensors)
    assert models.config_of(tmp_path / "shards") == config
    refold.convert(folder, tmp_path / "wide", dtype="f32")
    wide = {name: tensor.float() for name, tensor in tensors.items()}
    torch.testing.assert_close(models.tensors(tmp_path / "wide"), wide, rtol=0, atol=0)

    name = "model.layers.1.self_attn.v_proj.weight"
    other = models.save(tmp_path / "other", tensors | {name: tensors[name] * 2}, config)
    assert [row["name"] for row in refold.diff(folder, other).mismatches] == [name]
    with pytest.raises(refold.RefoldError, match="config"):
        refold.convert(folder, tmp_path / "model.gguf")


@pytest.mark.parametrize("lost", ["layers.1.", "layers.0.mlp.up_proj", "model.norm"])
def test_lost_tensors_are_not_put_down_to_its_code(stock, tmp_path, lost):
    tensors, config = stock
    kept = {name: tensor for name, tensor in tensors.items() if lost not in name}
    with pytest.raises(refold.RefoldError, match="lacks"):
        refold.convert(models.save(tmp_path / "own", kept, config), tmp_path / "copy")
