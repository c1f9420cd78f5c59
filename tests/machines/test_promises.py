"""What must hold on every system. These use no oracle, so that `test_others` can run them there."""

import io
import json
import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import refold
from refold.storage.blob import Blob
from refold.storage.local import LocalFile
from refold.write import disk, local_destination, plan
from refold.write.destination import work_folder
from tests.release import inputs
from tests.support import cli
from tests.support.files import contents
from tests.support.web import serve

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
# The program, which dies without cleaning up just before the nth rename of such a path.
DIE = """
import itertools, os, sys
from refold.cli.app import main
from refold.write import plan

plan.TILE_BYTES = 4096
ending, step = sys.argv.pop(1), sys.argv.pop(1)
steps = itertools.count()

def die(name, details):
    if name == "os.rename" and str(details[0]).endswith(ending) and next(steps) == int(step):
        os._exit(9)

sys.addaudithook(die)
main()
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "TILE_BYTES", 4096)
    monkeypatch.chdir(tmp_path)
    inputs.model(tmp_path / "source", "llama", tokenizer=True)
    return tmp_path / "source"


def python(*arguments, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([sys.executable, *map(str, arguments)], input=b"", **streams)


def carried_on(report):
    return any("Carried on" in note for note in report.notes)


def interrupt(*arguments):
    raise KeyboardInterrupt


def stopped_before_publishing(job):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(local_destination, "publish", interrupt)
        job()


def test_the_program_converts_and_verifies(source):
    command = ("-m", "refold", "convert", source, "模型.gguf", "--quant", "q4_k_m", "--verify")
    done = python(*command, "--json")
    assert json.loads(done.stdout)["verified"] == "close", done.stderr
    assert python(*command, "--force", stdout=subprocess.DEVNULL).returncode == 0
    assert sorted(os.listdir()) == ["source", "模型.gguf"]


@pytest.mark.parametrize("moment", [("journal.json.new", 9), (".gguf", 1)])
def test_a_killed_job_resumes_to_the_same_bytes(source, tmp_path, moment):
    refold.convert(source, "whole/m.gguf", max_shard_size="300KB")
    died = python("-c", DIE, *moment, "convert", source, "out/m.gguf", "--max-shard-size", "300KB")
    assert died.returncode == 9, died.stderr
    assert not list(tmp_path.glob("out/m-00001-*"))
    assert carried_on(refold.convert(source, "out/m.gguf", max_shard_size="300KB"))
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_second_job_is_refused(source, monkeypatch):
    others, publish = [], local_destination.publish

    def after_another(*arguments):
        others.append(python("-m", "refold", "convert", source, "out"))
        publish(*arguments)

    monkeypatch.setattr(local_destination, "publish", after_another)
    refold.convert(source, "out")
    assert [(other.returncode, b"another job" in other.stderr) for other in others] == [(2, True)]
    assert sorted(os.listdir()) == ["out", "source"]


def test_an_earlier_runs_paths_lead_nowhere(source, monkeypatch):
    folders = []
    monkeypatch.setattr(
        local_destination, "publish", lambda *all_: (folders.append(all_[1]), interrupt())
    )
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            refold.convert(source, "out")
    assert [(folder / "config.json").exists() for folder in folders] == [False, True]


def test_an_older_result_is_replaced_although_it_is_read_only(source, tmp_path):
    refold.convert(source, "out", container="torch")
    for path in (tmp_path / "out").iterdir():
        path.chmod(0o444)
    refold.convert(source, "out", force=True)
    assert refold.diff(source, "out").verdict == "identical"
    assert sorted(os.listdir()) == ["out", "source"]


def test_a_source_is_told_by_its_bytes_and_not_by_its_attributes(source):
    job, path = partial(refold.convert, source, "out", dtype="f32"), source / "model.safetensors"
    stopped_before_publishing(job)
    status, data = path.stat(), path.read_bytes()
    os.link(path, "backup")
    assert carried_on(job())
    stopped_before_publishing(partial(job, force=True))
    path.write_bytes(data[:-2] + b"\0\0")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not carried_on(job(force=True))
    assert refold.diff(source, "out").verdict == "identical"


def test_an_absolute_path_takes_a_weight_and_stays_out_of_the_card(source, tmp_path):
    inputs.adapter(tmp_path / "tuned", "llama", ("q_proj",))
    (source / "README.md").write_bytes(b"---\nlicense: mit\n---\n")
    refold.convert("source", "typed/out", lora="tuned:0.5")
    refold.convert(source.as_uri(), "absolute/out", lora=f"{tmp_path / 'tuned'}:0.5")
    assert contents(tmp_path / "absolute") == contents(tmp_path / "typed")
    assert b"tuned" in (tmp_path / "typed/out/README.md").read_bytes()


def test_a_glob_of_tensors_is_not_matched_against_files(source, tmp_path):
    (tmp_path / "lm_head.txt").touch()
    (source / "config.json").unlink()
    done = python("-m", "refold", "inspect", source, "--drop", "lm_head.*", "--tensors", "--json")
    assert (done.returncode, b'"lm_head.weight"' in done.stdout) == (0, False), done.stderr


def test_a_saved_map_is_known_again(source):
    for _ in range(2):
        refold.convert(source, "m.gguf", fit="8bpw", save_precision="map.yaml", force=True)
    refold.convert(source, "n.gguf", precision="map.yaml")
    assert refold.diff("m.gguf", "n.gguf").verdict == "identical"


def test_a_deep_destination_is_written(source, tmp_path):
    deep = tmp_path / ("d" * (235 - len(str(tmp_path)))) / "out"
    for _ in range(2):
        assert refold.convert(source, deep, verify=True, force=True).verified == "identical"
    assert os.listdir(deep.parent) == ["out"]


def test_a_url_gives_the_local_result(source, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    refold.convert(source, "local")
    with serve(tmp_path, lists=True, drops=9) as server:
        refold.convert(f"{server.url}/source", "remote")
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")


def test_a_sentencepiece_tokenizer_goes_there_and_back(tmp_path):
    import sentencepiece

    text, model = ["the cat saw me", "the dog saw us", "the owl saw them both"], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text),
        model_writer=model,
        model_type="bpe",
        vocab_size=288,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    ids = {"vocab_size": 288, "bos_token_id": 1, "eos_token_id": 2}
    inputs.model(tmp_path / "source", "llama", num_hidden_layers=1, **ids)
    (tmp_path / "source/tokenizer.model").write_bytes(model.getvalue())
    refold.convert(tmp_path / "source", tmp_path / "m.gguf")
    refold.convert(tmp_path / "m.gguf", tmp_path / "back")
    before, after = (
        sentencepiece.SentencePieceProcessor(str(tmp_path / name / "tokenizer.model")).encode(text)
        for name in ("source", "back")
    )
    assert after == before


@on_windows
@pytest.mark.parametrize(("name", "held"), [("m.gguf", "m.gguf"), ("out", "out/model.safetensors")])
def test_an_older_result_that_is_open_stays_and_the_work_is_kept(source, tmp_path, name, held):
    refold.convert(source, name)
    older = contents(tmp_path / name)
    with open(held, "rb"):
        result = cli.run("convert", source, name, "--dtype", "f32", "--force")
    if result.status == 0 and name == "out":
        pytest.skip("Wine renames a folder in which a file is open")
    assert ("has it open" in result.stderr, "work so far is kept" in result.stderr) == (True, True)
    assert contents(tmp_path / name) == older
    assert carried_on(refold.convert(source, name, dtype="f32", force=True))
    assert not work_folder(tmp_path / name).exists()


@on_windows
@pytest.mark.parametrize("name", ["model:1.gguf", "con.gguf", "new/a?/m", "Q:/m.gguf"])
def test_a_name_that_windows_forbids_is_refused(source, name):
    with pytest.raises(refold.RefoldError, match=r"does not allow|there is no Q:"):
        refold.convert(source, name)
    assert os.listdir() == ["source"]


@on_windows
@pytest.mark.parametrize("shard", ["C:model.safetensors", "model.safetensors:x", "nul"])
def test_an_index_names_no_drive_stream_or_device(source, shard):
    shutil.move(source / "model.safetensors", source / "model-00001-of-00001.safetensors")
    index = {"weight_map": {"lm_head.weight": shard}}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(refold.RefoldError, match=r"cannot name a file|missing"):
        refold.open(source)


@on_windows
def test_reads_and_writes_reach_beyond_4_gib(tmp_path):
    path, start, rows = tmp_path / "large", 2**32 + 5, inputs.noise("rows", (600, 64))
    disk.create(path, start + rows.size + 1)
    disk.write_at(path, [(start, rows.tobytes())])
    blob = Blob.of(LocalFile(path))
    assert blob.read(start - 1) == b"\0" + rows.tobytes() + b"\0"
    np.testing.assert_array_equal(blob.gather(start + 64 * np.arange(600), 16), rows[:, :16])
    path.unlink()
