"""What holds for every conversion: casts, side files, plans, refusals and reports."""

import contextlib
import os
import pty
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import refold
from refold.write import plan
from tests.support import cli, oracles
from tests.support.files import contents
from tests.support.gpt_oss import save_mxfp4
from tests.support.models import assert_same_bits, config_of, logits, save, tensors, torch
from tests.support.sparse import write_sparse


@pytest.mark.parametrize(("name", "dtype"), [("bf16", "bfloat16"), ("f16", "float16")])
def test_a_cast_rounds_as_torch_does_and_updates_the_config(tiny, tmp_path, name, dtype):
    source = tiny("qwen2", dtype="float32")
    report = refold.convert(source, tmp_path / "out", dtype=name)
    expected = {key: tensor.to(getattr(torch, dtype)) for key, tensor in tensors(source).items()}
    assert_same_bits(tensors(tmp_path / "out"), expected)
    assert config_of(tmp_path / "out")["dtype"] == dtype
    assert [f"F32 to {name.upper()}" in step for step in report.lossy] == [True]


def test_a_cast_counts_overflows_but_not_values_that_were_infinite(tmp_path):
    values = torch.tensor([7e4, -1e9, 65504, torch.inf, torch.nan])
    source = save(tmp_path / "source", {"w": values, "steps": torch.tensor([10**6])})
    flags = ("--dtype", "f16", "--accept", "overflow", "--json")
    result = cli.run("convert", source, tmp_path / "out", *flags)
    assert (result.status, result.json["overflows"]) == (0, 2)
    assert "2 values overflowed to infinity: w" in result.json["lossy"]
    assert tensors(tmp_path / "out")["steps"].dtype == torch.int64


def test_what_a_16_bit_model_keeps_in_f32_stays_so(tmp_path):
    state = {"matrix": torch.ones(9, 8).bfloat16(), "router_bias": torch.full((8,), 1 / 3)}
    refold.convert(save(tmp_path / "source", state), tmp_path / "out", dtype="f16")
    assert_same_bits(tensors(tmp_path / "out"), state | {"matrix": state["matrix"].half()})


def test_side_files_travel_but_a_lone_files_neighbours_do_not(tiny, tmp_path):
    source = save(tmp_path / "source", tensors(tiny("llama")), config_of(tiny("llama")))
    for name in ("LICENSE", "tokenizer.json", "optimizer.pt", "model.onnx"):
        (source / name).write_text(name)
    refold.convert(source, tmp_path / "whole")
    expected = {"LICENSE", "tokenizer.json", "config.json", "model.safetensors"}
    assert contents(tmp_path / "whole").keys() == expected
    (source / "config.json").unlink()
    refold.convert(source / "model.safetensors", tmp_path / "lone")
    assert contents(tmp_path / "lone").keys() == {"tokenizer.json", "model.safetensors"}


def test_a_bare_state_dict_gets_its_config_and_tokenizer_from_base(smollm, tiny, tmp_path):
    base = save(tmp_path / "base", {}, config_of(tiny("llama")))
    (base / "model.safetensors").unlink()
    (base / "tokenizer.json").write_bytes((smollm / "tokenizer.json").read_bytes())
    torch.save(tensors(tiny("llama")), tmp_path / "state.pt")
    refold.convert(tmp_path / "state.pt", tmp_path / "out", base=base)
    assert torch.equal(logits(tmp_path / "out"), logits(tiny("llama")))
    assert (tmp_path / "out/tokenizer.json").exists()


def test_a_stored_head_that_contradicts_the_tie_is_kept(tiny, tmp_path):
    config = config_of(tiny("llama")) | {"tie_word_embeddings": True}
    source = save(tmp_path / "source", tensors(tiny("llama")), config)
    report = refold.convert(source, tmp_path / "out")
    assert any("stored one differs" in warning for warning in report.warnings)
    assert report.caveats == ["tie_word_embeddings"]
    assert torch.equal(logits(tmp_path / "out"), logits(tiny("llama")))


@pytest.mark.parametrize("flags", [{"dtype": "f16"}, {"dtype": "bf16", "container": "torch"}])
def test_output_depends_on_neither_tiles_nor_threads(tmp_path, monkeypatch, flags):
    source = save_mxfp4(tmp_path / "source", num_hidden_layers=1)
    refold.convert(source, tmp_path / "a", threads=1, **flags)
    monkeypatch.setattr(plan, "TILE_BYTES", 1000)
    refold.convert(source, tmp_path / "b", threads=5, **flags)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_memory_does_not_grow_with_a_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "TILE_BYTES", 2**18)
    torch.save({"w": torch.zeros(4096, 4096, dtype=torch.bfloat16).T}, tmp_path / "big.pt")
    refold.convert(tmp_path / "big.pt", tmp_path / "warm", threads=2)
    tracemalloc.start()
    refold.convert(tmp_path / "big.pt", tmp_path / "out", threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25 / 4


def test_a_dry_run_writes_nothing_and_plans_the_same_files(tiny, tmp_path):
    planned = cli.run(
        "convert",
        tiny("llama"),
        tmp_path / "out",
        "--to",
        "meta",
        "--tp",
        "2",
        "--dry-run",
        "--json",
    )
    assert not list(tmp_path.iterdir())
    refold.convert(tiny("llama"), tmp_path / "out", to="meta", tp=2)
    sizes = {name: len(data) for name, data in contents(tmp_path / "out").items()}
    assert {file["name"]: file["bytes"] for file in planned.json["files"]} == sizes
    back = cli.run("convert", tmp_path / "out", tmp_path / "back", "--dry-run")
    assert "open: The head is dropped as tied" in back.stdout


def test_too_little_disk_stops_a_run_and_only_warns_a_dry_one(tmp_path):
    write_sparse(tmp_path / "huge.safetensors", {"w": ("U8", (2**20, 2**23))})
    with pytest.raises(refold.RefoldError, match=r"The output needs 8\.80 TB"):
        refold.convert(tmp_path / "huge.safetensors", tmp_path / "out")
    report = refold.convert(tmp_path / "huge.safetensors", tmp_path / "out", dry_run=True)
    assert "free" in report.warnings[0]


def without(state, name):
    return {key: tensor for key, tensor in state.items() if key != name}


@pytest.mark.parametrize(
    ("change", "config", "flags", "cause"),
    [
        (lambda s: s | {"stray.weight": torch.ones(2)}, {}, ["--to", "meta"], "holds stray.weight"),
        (lambda s: without(s, "model.norm.weight"), {}, [], "lacks model.norm.weight"),
        (dict, {"num_hidden_layers": 1}, ["--to", "gguf"], "holds model.layers.1."),
        (dict, {"num_key_value_heads": 3}, [], "k_proj.weight has the shape [32, 96]"),
        (dict, {"num_key_value_heads": 4}, [], "6 heads"),
        (dict, {"hidden_size": "96"}, [], "hidden_size is '96'"),
        (dict, {}, ["--tp", "2"], "--tp does not apply to the hf layout"),
        (dict, {}, ["--to", "onnx"], "neither a layout file nor one of"),
        (dict, {}, ["--to", "peft"], "The source is a model"),
        (dict, {}, ["--dtype", "int4"], "choose bf16, f16 or f32"),
        (dict, {}, ["--quant", "q4_k_m"], "not a type of the hf layout"),
        (dict, {}, ["--experts", "split"], "mixture of experts"),
        (dict, {}, ["--max-shard-size", "lots"], "not a size"),
        (dict, {}, ["--set", "rope_theta"], "KEY=VALUE"),
    ],
)
def test_bad_input_exits_2_before_anything_is_written(tiny, tmp_path, change, config, flags, cause):
    llama = tiny("llama")
    source = save(tmp_path / "source", change(tensors(llama)), config_of(llama) | config)
    result = cli.run("convert", source, tmp_path / "out", *flags)
    assert (result.status, result.stdout) == (2, "")
    assert cause in result.stderr
    assert list(tmp_path.iterdir()) == [source]


def test_a_hub_name_is_a_source(smollm, tmp_path):
    weights = refold.open(oracles.SMOLLM)
    expected = tensors(smollm)["model.norm.weight"].float().numpy()
    np.testing.assert_array_equal(np.asarray(weights["model.norm.weight"], np.float32), expected)


def test_a_terminal_gets_a_progress_bar_and_torch_is_never_imported(tiny, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-X", "importtime", "-m", "refold", "convert", tiny("llama")]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "TTY_COMPATIBLE": "1"}
    process = subprocess.Popen(
        [*command, tmp_path / "out"], stdout=theirs, stderr=theirs, env=environment
    )
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # reading fails once the other end is closed
        while chunk := os.read(ours, 65536):
            shown += chunk
    os.close(ours)
    assert process.wait() == 0
    assert all(part in shown for part in (b"converting", b"kB", b"No step is lossy"))
    assert not any(b" %s\r\n" % name in shown for name in (b"torch", b"transformers", b"llvmlite"))


def test_a_hub_name_works_in_a_fresh_process(smollm):
    command = [sys.executable, "-m", "refold", "inspect", oracles.SMOLLM]
    assert "134,515,008" in subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("conv", "convert"),
        ("convert a b --to intern", "internlm internlm2"),
        ("convert --dtype b", "bf16"),
    ],
)
def test_the_shell_completes_commands_and_values(monkeypatch, typed, offered):
    monkeypatch.setenv("_REFOLD_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"refold {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert cli.run().stdout.split() == offered.split()
