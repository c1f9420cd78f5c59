"""`diff --run`: the real engines see what refold's own tables cannot."""

import json
import os
import runpy
import sys

import pytest

import refold
from refold.engines import asking, processes
from refold.spellings.gguf.architectures import architectures_of
from tests.families import mtp, tiny
from tests.support import cli, models, oracles


@pytest.fixture(autouse=True)
def llama_cpp_on_path(monkeypatch):
    programs = oracles.file(oracles.LLAMA_CPP / "bin")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{programs}")
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # tests share cores


@pytest.fixture
def warm(monkeypatch):
    """Run the engine's script in this process, which has spent the seconds to import torch."""
    output = processes._output

    def in_process(command, *names):
        if command[0] != sys.executable:
            return output(command, *names)
        monkeypatch.setattr(sys, "argv", list(map(str, command[1:])))
        runpy.run_path(sys.argv[0], run_name="__main__")
        return ""

    monkeypatch.setattr(processes, "_output", in_process)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("llama") / "hf", num_hidden_layers=3)


def to_gguf(source, folder, **options):
    refold.convert(source, folder / "model.gguf", verify=True, **options)
    return folder / "model.gguf"


def test_the_command(llama, tmp_path):
    result = cli.run("diff", llama, to_gguf(llama, tmp_path), "--run", "--python", sys.executable)
    assert result.status == 0 and "against llama.cpp: 3" in result.stdout
    assert "token ids, logits; not compared: nothing" in result.stdout


def test_a_folder_of_ggufs_gets_a_row_for_each(llama, tmp_path, warm, monkeypatch):
    refold.convert(llama, tmp_path / "m-{quant}.gguf", quant="q8_0,q4_0")
    refold.convert(llama, tmp_path / "m-wrong.gguf", set={"rope_theta": 3.0})
    asked, ask = [], asking.ask_python
    monkeypatch.setattr(asking, "ask_python", lambda *all_: (asked.append(1), ask(*all_))[1])
    result = cli.run("diff", llama, tmp_path, "--run")
    _, narrow, wide, wrong = (line.split() for line in result.stdout.splitlines()[:4])
    assert (result.status, len(asked)) == (1, 1)
    assert [row[1] for row in (narrow, wide, wrong)] == ["close", "close", "different"]
    assert float(narrow[2]) > 10 * float(wide[2]) and "m-wrong.gguf: " in result.stdout
    report = cli.run("diff", llama, tmp_path, "--json").json
    assert [each["passed"] for each in report["files"].values()] == [True, True, False]


@pytest.mark.parametrize("vocabulary", [601, 603])
def test_any_size_of_vocabulary_and_text(tmp_path, warm, vocabulary):
    source = tiny.save("llama", tmp_path / "hf", num_hidden_layers=1, vocab_size=vocabulary)
    gguf, lengths = to_gguf(source, tmp_path), set()
    for digits in range(1, 5):
        (text := tmp_path / "text").write_text("7" * digits)
        report = refold.diff(source, gguf, run=True, text=text)
        assert report.passed and report.run["same_ids"]
        lengths.add(report.run["positions"] % 4)
    assert len(lengths) == 4


@pytest.mark.parametrize("quant", ["q8_0", "q4_k_m"])
def test_a_real_model_passes_against_its_quantization(smollm, tmp_path, warm, quant):
    (text := tmp_path / "text").write_text("The ferry left the harbour at dawn, 1987. " * 4)
    refold.convert(smollm, gguf := tmp_path / "model.gguf", quant=quant)
    report = refold.diff(smollm, gguf, run=True, text=text)
    assert report.verdict == "close" and report.run["same_ids"] and report.run["kl"] > 0


@pytest.mark.parametrize("quant", [None, "q8_0"])
def test_a_wrong_table_fails_only_in_the_engines(llama, tmp_path, warm, monkeypatch, quant):
    [architecture, *_] = architectures_of(tiny.FAMILIES["llama"])
    for table in (architecture.table, architecture.spelling.rows):
        monkeypatch.setitem(table, "blk.{layer}.ffn_gate", "up")
        monkeypatch.setitem(table, "blk.{layer}.ffn_up", "gate")
    gguf = to_gguf(llama, tmp_path, quant=quant)
    assert refold.diff(llama, gguf).passed
    for layers in (None, "1"):
        report = refold.diff(llama, gguf, run=True, layers=layers)
        assert (report.verdict, report.mismatches) == ("different", [])
        assert report.run["problems"][0].startswith("logits: KL")


def test_mlx_lm_runs_an_mlx_folder(llama, tmp_path, warm):
    oracles.module("mlx_lm")
    refold.convert(llama, folder := tmp_path / "mlx", to="mlx", quant="q8", set={"group_size": 32})
    report = refold.diff(llama, folder, run=True)
    assert report.passed and report.run["same_ids"] and report.run["kl"] > 0
    config = models.config_of(folder) | {"rope_traditional": True}  # only mlx-lm reads it
    (folder / "config.json").write_text(json.dumps(config))
    assert refold.diff(llama, folder, run=True).run["problems"][0].startswith("logits: KL")


def test_a_window_that_llama_cpp_ignores(tmp_path, warm):
    """The text must reach beyond the window, which is longer than the usual text."""
    sizes = {"sliding_window": 600, "max_position_embeddings": 2048}
    source = tiny.save("mistral", tmp_path / "hf", **sizes)
    assert refold.diff(source, to_gguf(source, tmp_path), run=True).passed  # within the window
    gguf = to_gguf(source, tmp_path, accept="sliding_window", force=True)
    report = refold.diff(source, gguf, run=True)
    assert not report.run["passed"] and report.run["positions"] > 600
    (text := tmp_path / "text").write_text("the quick brown fox")
    report = refold.diff(source, gguf, run=True, text=text)
    assert report.run["passed"] and "logits beyond the sliding window of 600" in report.not_compared


def test_other_token_ids(llama, tmp_path, warm):
    gguf = to_gguf(llama, tmp_path, set={"tokenizer.ggml.pre": "qwen2"})
    run = refold.diff(llama, gguf, run=True).run
    assert run["same_ids"] is False and run["problems"][0].startswith("token ids: from token")


def test_layers_are_cut_on_both_sides(llama, tmp_path, warm):
    assert refold.diff(llama, to_gguf(llama, tmp_path), run=True, layers="0,2").passed
    refold.convert(llama, cut := tmp_path / "cut.gguf", layers="0,2")
    assert refold.diff(llama, cut, run=True, layers="0,2").passed
    assert not refold.diff(llama, cut, run=True, layers="1,2").run["passed"]


def with_mtp_layers(folder):
    tensors = models.tensors(tiny.save("nemotron_h", folder))
    config = models.config_of(folder) | {"num_nextn_predict_layers": 1}
    assert "num_hidden_layers" not in config  # only the length of a list states it
    return models.save(folder, tensors | mtp.of_nemotron(tensors), config)


_ALONE = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
LAYERED = {
    "a hybrid with MTP layers": (with_mtp_layers, "0-2"),
    "sizes by layer": (lambda folder: tiny.save("gemma4_text", folder, **_ALONE), "0,3"),
    "in the GGUF of its kin": (lambda folder: tiny.save("mistral", folder), "1"),
    "a wrapper with a list of its own": (tiny.listed("WRAPPED")["llava-siglip"].save, "1"),
}


@pytest.mark.parametrize("case", LAYERED)
def test_each_way_of_cutting_gives_one_model(case, tmp_path, warm):
    save, layers = LAYERED[case]
    gguf = to_gguf(source := save(tmp_path / "hf"), tmp_path, dtype="f32")
    report = refold.diff(source, gguf, run=True, layers=layers)
    assert report.passed and report.run["kl"] < 1e-5
    refold.convert(source, tmp_path / "cut", layers=layers)
    refold.convert(gguf, tmp_path / "cut.gguf", layers=layers)
    assert refold.diff(tmp_path / "cut", tmp_path / "cut.gguf").passed


def test_a_cut_that_llama_cpp_would_abort_on(tmp_path):
    source = tiny.listed("WRAPPED")["qwen3_vl_moe"].save(tmp_path / "hf")
    with pytest.raises(refold.RefoldError, match=r"features of the vision tower.*Keep more layers"):
        refold.diff(source, to_gguf(source, tmp_path), run=True, layers="0")


def test_a_missing_engine_says_how_to_install_it(llama, tmp_path, monkeypatch):
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    python.chmod(0o755)
    result = cli.run("diff", llama, llama, "--run", "--python", python)
    assert result.status == 2 and "pip install transformers torch" in result.stderr
    monkeypatch.setenv("PATH", str(tmp_path))
    result = cli.run("diff", llama, to_gguf(llama, tmp_path), "--run")
    assert result.status == 2 and "brew install llama.cpp" in result.stderr


def test_a_checkpoints_own_code_never_runs(llama, tmp_path, warm):
    refold.convert(llama, folder := tmp_path / "remote")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "novel"}
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="custom code"):
        refold.diff(folder, folder, run=True)
    assert not (tmp_path / "ran").exists()


def test_refusals(llama, tmp_path):
    refold.convert(llama, tmp_path / "meta", to="rtp-llm")
    for arguments, words in (
        ([tmp_path / "meta", "--run"], "has no engine"),
        ([llama, "--text", "file"], "applies only to --run"),
        ([llama, "--run", "--text", tmp_path / "absent"], "cannot be read"),
        ([llama, "--run", "--python", tmp_path / "absent"], "no such program"),
    ):
        result = cli.run("diff", llama, *arguments)
        assert result.status == 2 and words in result.stderr
