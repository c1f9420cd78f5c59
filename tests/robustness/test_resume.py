"""Kills, full disks and second jobs: DST is whole or absent, and the same command carries on."""

import errno
import os
import random
import signal
import time

import pytest

import refold
from refold.conversion import executor, plan, staging
from tests.support import cli
from tests.support.files import contents
from tests.support.models import config_of, save, tensors

FLAGS = {"dtype": "f16", "container": "torch", "max_shard_size": "200KB", "threads": 2}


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
    out, older = tmp_path / "out", contents(source)
    started = time.monotonic()
    refold.convert(source, out, **FLAGS)
    whole, moments, resumed = time.monotonic() - started, random.Random(0), 0
    for attempt in range(20):
        refold.convert(source, out, force=True)
        older = contents(out)
        if not (child := os.fork()):
            try:
                refold.convert(source, out, force=True, **FLAGS)
            finally:
                os._exit(0)
        journal, deadline = staging.work_folder(out) / "journal.json", time.monotonic() + 5 * whole
        while attempt % 2 and not journal.exists() and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(moments.uniform(0, whole) / (1 + attempt % 2))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        assert contents(out) in (older, expected)
        report = refold.convert(source, out, force=True, **FLAGS)
        assert (contents(out), report.overflows) == (expected, 3)
        resumed += any("Carried on" in note for note in report.notes)
    assert resumed
    assert not staging.work_folder(out).exists()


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
    assert not (staging.work_folder(tmp_path / "out") / "journal.json").exists()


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


def test_two_jobs_on_one_destination_cannot_mix(source, expected, tmp_path, monkeypatch):
    results, publish = [], staging.Stage.publish

    def with_a_rival(stage):
        results.append(cli.run("convert", source, tmp_path / "out"))
        publish(stage)

    monkeypatch.setattr(staging.Stage, "publish", with_a_rival)
    refold.convert(source, tmp_path / "out", **FLAGS)
    assert [(r.status, "another job" in r.stderr) for r in results] == [(2, True)]
    assert contents(tmp_path / "out") == expected


def test_an_older_destination_survives_where_paths_cannot_be_swapped(
    source, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(staging, "exchange", lambda a, b: False)
    out = tmp_path / "out"
    refold.convert(source, out)
    older = contents(out)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(refold.RefoldError):
        replace = os.replace

        def fails_on_dst(old, new):
            if os.fspath(new) == str(out):
                raise OSError(errno.EIO, "Input/output error")
            replace(old, new)

        patch.setattr(os, "replace", fails_on_dst)
        refold.convert(source, out, force=True, **FLAGS)
    assert contents(out) == older
    refold.convert(source, out, force=True, **FLAGS)
    assert contents(out) == expected


def test_force_spares_the_source_and_what_is_not_a_checkpoint(source, tmp_path):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/config.json").write_text("{}")
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "links").mkdir()
    for file in source.iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    refold.convert(source, tmp_path / "models")
    refold.convert(source, tmp_path / "models/another")
    before = contents(tmp_path)
    for origin, destination, cause in (
        (source, source, "is, or holds, the source"),
        (source, tmp_path, "is, or holds, the source"),
        (source, tmp_path / "link", "is, or holds, the source"),
        (source, source / "model.safetensors", "is, or holds, the source"),
        (tmp_path / "links", source, "is, or holds, the source"),
        (source, tmp_path / "thesis", "is not a checkpoint"),
        (source, tmp_path / "models", "is not a checkpoint"),
    ):
        with pytest.raises(refold.RefoldError, match=cause):
            refold.convert(origin, destination, force=True)
    with pytest.raises(refold.RefoldError, match="already exists"):
        refold.convert(source, tmp_path / "models/another")
    assert contents(tmp_path) == before
