"""Kills, full disks and second jobs: DST is whole or absent, and the same command carries on."""

import errno
import itertools
import os
import shutil
from functools import partial

import pytest

import refold
from refold.write import build, executor, local_destination, plan
from refold.write.destination import work_folder
from tests.support import cli
from tests.support.files import contents
from tests.support.models import config_of, save, tensors
from tests.write.killing import RENAMES, claim_of, is_write, killed_at

FLAGS = {"dtype": "f16", "container": "torch", "max_shard_size": "200KB", "threads": 2}
FLAGS |= {"accept": "overflow"}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(plan, "TILE_BYTES", 4096)


@pytest.fixture
def source(tiny, tmp_path):
    state = tensors(tiny("llama"))
    state["model.embed_tokens.weight"][0, :3] = 1e6  # counts must survive a restart too
    return save(tmp_path / "source", state, config_of(tiny("llama")))


@pytest.fixture
def expected(source, tmp_path):
    refold.convert(source, tmp_path / "unbroken", **FLAGS)
    return contents(tmp_path / "unbroken")


def failing_after(monkeypatch, count, error):
    """The list that each written tile's size is added to."""
    written, write = [], os.pwrite

    def limited(descriptor, data, offset):
        if len(written) >= count:
            write(descriptor, data[: len(data) // 2], offset)
            raise error
        written.append(len(data))
        return write(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", limited)
    return written


def interrupted(source, destination, error=None, **flags):
    with pytest.MonkeyPatch.context() as patch:
        written = failing_after(
            patch, 100, error or OSError(errno.ENOSPC, "No space left on device")
        )
        with pytest.raises(type(error) if error else refold.RefoldError) as raised:
            refold.convert(source, destination, **FLAGS | flags)
    return sum(written), str(raised.value)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_job_killed_at_any_moment_resumes_to_the_same_bytes(source, expected, tmp_path):
    out, resumed = tmp_path / "out", []
    job = partial(refold.convert, source, out, force=True, **FLAGS)

    def is_step(event, arguments):
        return is_write(event, arguments) or event in RENAMES

    for step in itertools.count(0, 17):
        refold.convert(source, out, force=True)
        older = contents(out)
        if not killed_at(step, is_step, job):
            break
        assert contents(out) in (older, expected)
        report = job()
        assert (contents(out), report.overflows) == (expected, 3)
        assert report.accepted == ["overflow"]
        resumed.append(any("Carried on" in note for note in report.notes))
        assert not work_folder(out).exists()
    assert len(resumed) > 8
    assert all(resumed[3:-1])  # writing waits for the journal, once it is two stretches ahead


@pytest.mark.parametrize("error", [None, KeyboardInterrupt()], ids=["full disk", "Ctrl-C"])
def test_a_failed_write_loses_nothing(source, expected, tmp_path, monkeypatch, error):
    out = tmp_path / "out"
    before, message = interrupted(source, out, error, threads=1)
    assert error or "No space left on device" in message
    assert not out.exists()
    after = failing_after(monkeypatch, 10**9, None)
    refold.convert(source, out, **FLAGS)
    assert contents(out) == expected
    assert before + sum(after) <= sum(map(len, expected.values()))


def test_nothing_is_recorded_once_a_sync_has_failed(source, expected, tmp_path):
    calls = []

    def fails_once(path, **options):
        calls.append(path)
        if len(calls) == 1:
            raise OSError(errno.EIO, "Input/output error")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(refold.RefoldError):
        patch.setattr(executor, "sync", fails_once)
        refold.convert(source, tmp_path / "out", **FLAGS)
    assert not (claim_of(tmp_path / "out") / "journal.json").exists()


def test_a_changed_source_or_option_starts_afresh(source, tmp_path):
    def change_a_value():
        status, state = (source / "model.safetensors").stat(), tensors(source)
        save(source, state | {"model.embed_tokens.weight": state["lm_head.weight"]})
        os.utime(source / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))

    for change, flags in ((change_a_value, FLAGS), (lambda: None, FLAGS | {"dtype": "bf16"})):
        interrupted(source, tmp_path / "out", force=True)
        change()
        report = refold.convert(source, tmp_path / "out", force=True, **flags)
        assert not any("Carried on" in note for note in report.notes)
        refold.convert(source, tmp_path / "unbroken", force=True, **flags)
        assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_another_build_starts_afresh(source, tmp_path, monkeypatch, request):
    package = shutil.copytree(build.PACKAGE / "tensors", tmp_path / "package")
    monkeypatch.setattr(build, "PACKAGE", package)
    request.addfinalizer(build.build_digest.cache_clear)
    for edit, resumes in (("", True), ("ROUNDING = 1\n", False)):
        build.build_digest.cache_clear()
        interrupted(source, tmp_path / "out", force=True)
        with (package / "arrays.py").open("a") as module:
            module.write(edit)
        build.build_digest.cache_clear()
        report = refold.convert(source, tmp_path / "out", force=True, **FLAGS)
        assert any("Carried on" in note for note in report.notes) == resumes


def flip_every_700th_byte(path):
    data = bytearray(path.read_bytes())
    data[::700] = bytes(byte ^ 1 for byte in data[::700])
    path.write_bytes(data)


def overstate_the_journal(work):
    journal = work / "journal.json"
    journal.write_text(journal.read_text().replace('"tiles": ', '"tiles": 1'))


DAMAGE = {
    "data and padding": lambda work: [*map(flip_every_700th_byte, (work / "new").iterdir())],
    "checksums": lambda work: flip_every_700th_byte(work / "checksums"),
    "no checksums": lambda work: (work / "checksums").unlink(),
    "reads": lambda work: flip_every_700th_byte(work / "reads"),
    "journal": overstate_the_journal,
    "not a journal": lambda work: (work / "journal.json").write_text("[]"),
    "short file": lambda work: os.truncate(max((work / "new").iterdir()), 10),
    "stray file": lambda work: (work / "new/model.safetensors").touch(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_work_that_was_damaged_after_a_kill_is_not_published(source, expected, tmp_path, damage):
    interrupted(source, tmp_path / "out")
    DAMAGE[damage](claim_of(tmp_path / "out"))
    report = refold.convert(source, tmp_path / "out", **FLAGS)
    assert (contents(tmp_path / "out"), report.overflows) == (expected, 3)
    assert any("damaged" in text for text in report.warnings) == (damage == "data and padding")


def meanwhile(monkeypatch, step, action):
    """Run `action` once, as the job comes to that step."""
    waiting, usual = [action], getattr(local_destination, step)

    def preceded(*arguments):
        if waiting:
            waiting.pop()()
        return usual(*arguments)

    monkeypatch.setattr(local_destination, step, preceded)


def test_two_jobs_on_one_destination_cannot_mix(source, expected, tmp_path, monkeypatch):
    out, results = tmp_path / "out", []
    meanwhile(monkeypatch, "publish", lambda: results.append(cli.run("convert", source, out)))
    refold.convert(source, out, **FLAGS)
    assert [(r.status, "another job" in r.stderr) for r in results] == [(2, True)]
    assert contents(out) == expected


@pytest.mark.parametrize("step", ["execute", "publish"])
def test_a_job_whose_work_was_removed_leaves_its_successor_alone(
    source, expected, tmp_path, monkeypatch, step
):
    out = tmp_path / "out"

    def give_up_and_start_again():
        shutil.rmtree(work_folder(out))
        interrupted(source, out)

    meanwhile(monkeypatch, step, give_up_and_start_again)
    with pytest.raises(refold.RefoldError, match="was removed"):
        refold.convert(source, out, **FLAGS | {"dtype": "bf16"})
    assert not out.exists()
    report = refold.convert(source, out, **FLAGS)
    assert "Carried on" in report.notes[-1]
    assert not any("damaged" in text for text in report.warnings)
    assert contents(out) == expected
