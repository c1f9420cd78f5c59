"""`--entry`, `--drop` and `--rename`, and the errors that advise them."""

import re
import shlex
import warnings

import pytest

import refold
from tests.support import adapters, cli, models, oracles
from tests.support.models import assert_same_bits, tensors, torch


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def save_nested(folder, container, states):
    folder.mkdir()
    if container == "torch":
        torch.save(states | {"step": 3}, folder / "last.pt")
    elif container == "distcp":
        with warnings.catch_warnings(action="ignore"):
            oracles.module("torch.distributed.checkpoint").save(states, checkpoint_id=folder)
    else:
        flat = {f"{key}.{name}": t for key, state in states.items() for name, t in state.items()}
        models.save(folder, flat)
    return folder


@pytest.mark.parametrize("container", ["torch", "distcp", "safetensors"])
def test_entry_chooses_among_state_dicts(tiny, tmp_path, container):
    actor, ema = tiny("llama"), tiny("llama", seed=1)
    states = {"actor": tensors(actor), "ema": prefixed("module.", tensors(ema))}
    run = save_nested(tmp_path / "run", container, states)
    refused = cli.run("convert", run, tmp_path / "out", "--base", actor)
    assert (refused.status, "--entry " in refused.stderr) == (2, True)
    for entry, stock in (("actor", actor), ("ema", ema)):
        report = refold.convert(run, tmp_path / entry, base=actor, entry=entry)
        assert_same_bits(tensors(tmp_path / entry), tensors(stock))
        assert any(note.startswith("Left out by --entry") for note in report.notes)
    with pytest.raises(refold.RefoldError, match=r"no entry critic\. Its keys are actor, ema"):
        refold.open(run, entry="critic")


def test_entry_wins_over_the_usual_key_and_may_lie_deeper(tmp_path):
    one, two = ({"a.weight": torch.full((2,), value)} for value in (1.0, 2.0))
    torch.save({"model": one, "extra": {"ema": two}, "optimizer": {"ema": one}}, tmp_path / "m.pt")
    assert refold.open(tmp_path / "m.pt")["a.weight"][0] == 1
    assert refold.open(tmp_path / "m.pt", entry="ema")["a.weight"][0] == 2


@pytest.mark.parametrize("container", ["torch", "distcp", "safetensors"])
@pytest.mark.parametrize("keys", [("student", "teacher"), ("model", "ref_model")], ids="+".join)
def test_two_models_need_the_entry_that_the_error_names(tiny, tmp_path, container, keys):
    stocks = dict(zip(keys, (tiny("llama", seed=1), tiny("llama")), strict=True))
    run = save_nested(tmp_path / "run", container, {k: tensors(s) for k, s in stocks.items()})
    refused = cli.run("convert", run, tmp_path / "out", "--base", tiny("llama"))
    assert refused.status == 2 and all(key in refused.stderr for key in keys)
    entries = re.findall(r"--entry (\S+)", refused.stderr)
    assert entries
    for entry in entries:
        refold.convert(run, tmp_path / entry, base=tiny("llama"), entry=entry)
        assert_same_bits(tensors(tmp_path / entry), tensors(stocks[entry]))


def test_an_optimizers_moments_are_no_second_model(tiny, tmp_path):
    state = tensors(tiny("llama"))
    run = save_nested(tmp_path / "run", "torch", {"model": state, "optimizer": {"exp_avg": state}})
    refold.convert(run, tmp_path / "out", base=tiny("llama"))
    assert_same_bits(tensors(tmp_path / "out"), state)


def test_two_names_for_one_tensor_of_a_wrapped_model_are_refused(tiny, tmp_path):
    stock = tiny("llama")
    state = prefixed("language_model.", tensors(stock)) | {"lm_head.weight": torch.ones(200, 96)}
    config = {"model_type": "llava", "text_config": models.config_of(stock)}
    with pytest.raises(refold.RefoldError, match="would both be named lm_head"):
        refold.convert(models.save(tmp_path / "in", state, config), tmp_path / "out")


VALUE_HEAD = {"v_head.0.weight": torch.ones(1, 96)}
MISNAMED = {
    "--rename policy.=": lambda state: prefixed("policy.", state),
    "--rename body.=model.": lambda state: {
        n.replace("model.", "body."): t for n, t in state.items()
    },
    "--entry student": lambda state: prefixed("student.", state) | {"loss.scale": torch.ones(1)},
}


@pytest.mark.parametrize("flag", MISNAMED)
@pytest.mark.parametrize("has_config", [True, False])
def test_the_flag_that_an_error_advises_solves_it(tiny, tmp_path, flag, has_config):
    stock, tuned = tiny("llama"), tiny("llama", seed=1)
    config = models.config_of(stock) if has_config else None
    run = models.save(tmp_path / "run", MISNAMED[flag](tensors(tuned)), config)
    command = ("convert", run, tmp_path / "out", "--base", stock)
    if has_config or "policy" not in flag:
        assert cli.run(*command).stderr.endswith(f" {flag}\n")
        command = (*command, *shlex.split(flag))
    assert cli.run(*command).status == 0  # otherwise the base's names show the prefix
    assert_same_bits(tensors(tmp_path / "out"), tensors(tuned))


def test_an_error_about_unknown_tensors_gives_the_glob_that_drops_them(tiny, tmp_path):
    refold.convert(tiny("llama"), tmp_path / "meta", to="meta")
    file = tmp_path / "meta/consolidated.00.pth"
    gates = {f"layers.{layer}.attention.gate": torch.ones(6) for layer in range(2)}
    torch.save(torch.load(file) | VALUE_HEAD | gates, tmp_path / "more.pth")
    (tmp_path / "more.pth").replace(file)
    flags = "--drop 'v_head.*' --drop 'layers.*.attention.gate'"
    assert cli.run("convert", file, tmp_path / "out").stderr.endswith(f" {flags}\n")
    assert cli.run("convert", file, tmp_path / "out", *shlex.split(flags)).status == 0
    assert_same_bits(tensors(tmp_path / "out"), tensors(tiny("llama")))


def test_what_is_dropped_is_reported_and_the_rest_verifies(tiny, tmp_path):
    stock = tiny("llama")
    run = models.save(tmp_path / "run", tensors(stock) | VALUE_HEAD, models.config_of(stock))
    report = refold.convert(run, tmp_path / "out", drop="v_head.*", verify=True)
    assert report.lossy == ["Dropped by --drop: v_head.0.weight"]
    assert_same_bits(tensors(tmp_path / "out"), tensors(stock))


def test_rename_comes_before_detection(tiny, tmp_path):
    """Only its names show that this model, whose config says llama, is in Baichuan's layout."""
    stock = tiny("llama", num_key_value_heads=6)
    refold.convert(stock, tmp_path / "dialect", to="baichuan")
    state = {name.replace("W_pack", "qkv"): t for name, t in tensors(tmp_path / "dialect").items()}
    run = models.save(tmp_path / "run", state, models.config_of(stock))
    stems = [f"model.layers.{layer}.self_attn." for layer in range(2)]
    report = refold.convert(run, tmp_path / "out", rename={f"{s}qkv": f"{s}W_pack" for s in stems})
    assert report.from_layout == "baichuan"
    assert_same_bits(tensors(tmp_path / "out"), tensors(stock))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"drop": "v_head.*"}, r"--drop v_head\.\*: matches no stored name"),
        ({"rename": "net.="}, "matches no stored name"),
        ({"rename": "net."}, "OLD=NEW"),
        ({"drop": "*"}, "leaves no tensor"),
        ({"rename": {"model.layers.0.": "model.layers.1."}}, "would both be named"),
    ],
)
def test_a_flag_that_would_do_nothing_or_harm_is_refused(tiny, flags, message):
    with pytest.raises(refold.RefoldError, match=message):
        refold.open(tiny("llama"), **flags)


@pytest.mark.parametrize(
    "target",
    [
        {"to": "gguf"},
        {"to": "meta", "tp": 2},
        {"to": "megatron", "tp": 2, "pp": 2},
        {"to": "megatron", "container": "torch_dist"},
        {"to": "mlc"},
        {"to": "rtp-llm"},
    ],
    ids=str,
)
def test_no_layout_ignores_the_flags(tiny, tmp_path, target):
    stored = tmp_path / ("model.gguf" if target["to"] == "gguf" else "model")
    refold.convert(tiny("llama"), stored, **target)
    name = next(name for name in refold.open(stored, rank=0) if "emb" in name)
    for flags in ({"drop": name}, {"rename": {name: "other"}}, {"entry": "actor"}):
        with pytest.raises(refold.RefoldError):
            refold.convert(stored, tmp_path / "out", **flags)


def test_an_adapter_can_lose_a_layer(tiny, tmp_path):
    adapters.train(tiny("llama"), tmp_path / "lora")
    refold.convert(tmp_path / "lora", tmp_path / "out", drop="*.layers.0.*")
    kept = {n: t for n, t in adapters.tensors(tmp_path / "lora").items() if ".layers.1." in n}
    assert_same_bits(adapters.tensors(tmp_path / "out"), kept)
