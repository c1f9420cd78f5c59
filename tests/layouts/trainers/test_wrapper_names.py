"""State dicts of models that torch has wrapped, saved as they come."""

import json
import warnings

import pytest

import refold
from tests.support import adapters, models, oracles
from tests.support.models import torch

checkpointing = oracles.module("torch.distributed.algorithms._checkpoint.checkpoint_wrapper")
dcp = oracles.module("torch.distributed.checkpoint")


def wrapped_state(model):
    """From `named_parameters`, since the checkpointing wrapper hides itself from `state_dict`."""
    checkpointing.apply_activation_checkpointing(
        model, check_fn=lambda module: type(module).__name__.endswith("DecoderLayer")
    )
    outer = torch.nn.DataParallel(torch.compile(model))
    state = {name: parameter.detach() for name, parameter in outer.named_parameters()}
    assert any("module._orig_mod" in name and "_checkpoint_wrapped" in name for name in state)
    return state


def save_shards(folder, state):
    """The first shard holds one tensor, so that no shard stands for the whole."""
    names = list(state)
    files = {
        f"model-0000{n + 1}-of-00002.safetensors": p for n, p in enumerate([names[:1], names[1:]])
    }
    for file, held in files.items():
        models.save(folder, {name: state[name] for name in held}, name=file)
    places = {name: file for file, held in files.items() for name in held}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def save_distributed(folder, state):
    with warnings.catch_warnings(action="ignore"):
        dcp.save({"model": state}, checkpoint_id=folder)


SAVERS = {
    "safetensors": models.save,
    "shards": save_shards,
    "torch": lambda folder, state: torch.save({"model": state, "step": 3}, folder / "last.pt"),
    "distcp": save_distributed,
}


@pytest.mark.parametrize("container", SAVERS)
def test_a_wrapped_model_gets_its_own_names_back(tiny, tmp_path, container):
    stock, saved = tiny("qwen2", dtype="float32"), tmp_path / "saved"
    saved.mkdir()
    SAVERS[container](saved, wrapped_state(models.load(stock)))
    refold.convert(saved, tmp_path / "out", base=stock)
    models.assert_same_bits(models.tensors(tmp_path / "out"), models.tensors(stock))


def test_a_wrapped_adapter_gets_its_own_names_back(tiny, tmp_path):
    stock = tiny("qwen2", dtype="float32")
    tuned = adapters.train(stock, tmp_path / "clean")
    factors = {name: t for name, t in wrapped_state(tuned).items() if "lora_" in name}
    adapters.save(tmp_path / "wrapped", factors, **adapters.config_of(tmp_path / "clean"))
    refold.convert(tmp_path / "wrapped", tmp_path / "out")
    models.assert_same_bits(
        adapters.tensors(tmp_path / "out"), adapters.tensors(tmp_path / "clean")
    )


def test_a_submodule_that_is_called_module_keeps_its_name(tmp_path):
    state = {"module.weight": torch.ones(2), "head.my_orig_mod.weight": torch.ones(3)}
    save_shards(tmp_path, state)
    assert sorted(refold.open(tmp_path)) == sorted(state)


def test_a_tensor_that_is_there_wrapped_and_plain_is_refused(tmp_path):
    models.save(tmp_path, {"_orig_mod.a.weight": torch.ones(2), "a.weight": torch.zeros(2)})
    with pytest.raises(refold.RefoldError, match=r"would both be named a\.weight"):
        refold.open(tmp_path)
