"""A source's permissions or links may change during a job. Its bytes may not, whatever its date."""

import itertools
import os
from collections import Counter

import pytest

import refold
from refold.storage import local
from refold.write import plan, tiles
from tests.release import inputs
from tests.support.files import contents

JOBS = {
    "quantized": {"to": "gguf", "quant": "q8_0"},
    "copied": {},
    "sliced": {"to": "meta", "tp": 2},
}
TOUCHES = {
    "chmod": lambda path: path.chmod(0o444),
    "chmod to the same": lambda path: path.chmod(path.stat().st_mode),
    "hard link": lambda path: os.link(path, path.parents[1] / "backup"),
}


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "TILE_BYTES", 8192)
    monkeypatch.setattr(tiles, "_WORTH_A_COPY", 1000)
    inputs.model(tmp_path / "source", "llama")
    return tmp_path / "source/model.safetensors"


def touch(path, action):
    """A coarse clock may give the change the stamp that the file has, so its mode is set again."""
    before = path.stat().st_ctime_ns
    action(path)
    while path.stat().st_ctime_ns == before:
        path.chmod(path.stat().st_mode)


def rewrite(path, place):
    """Change one byte, put the date back, and change the mode too, as `cp -p` may."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[place] ^= 0x80  # a sign
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    path.chmod(0o600)


def at_tile(monkeypatch, number, action):
    """Run `action` before that tile is written, and return how often each tile is worked out."""
    count, made = itertools.count(), Counter()
    write, work_out = tiles.write_tile, tiles.tile_bytes

    def write_tile(*arguments):
        if next(count) == number:
            action()
        return write(*arguments)

    def bytes_of(plan, tile):
        made[tile] += 1
        return work_out(plan, tile)

    monkeypatch.setattr(tiles, "write_tile", write_tile)
    monkeypatch.setattr(tiles, "tile_bytes", bytes_of)
    return made


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(("job", "how"), [*zip(JOBS, TOUCHES, strict=True)])
def test_a_running_job_keeps_its_work(weights, tmp_path, monkeypatch, job, how):
    refold.convert(weights.parent, tmp_path / "calm", **JOBS[job])
    at_tile(monkeypatch, 30, lambda: touch(weights, TOUCHES[how]))
    report = refold.convert(weights.parent, tmp_path / "out", threads=1, **JOBS[job])
    assert contents(tmp_path / "out") == contents(tmp_path / "calm")
    assert "Carried on" in report.notes[-1]


def test_a_stopped_job_encodes_nothing_twice(weights, tmp_path, monkeypatch):
    made = at_tile(monkeypatch, 30, interrupt)
    with pytest.raises(KeyboardInterrupt):
        refold.convert(weights.parent, tmp_path / "out", threads=1, **JOBS["quantized"])
    encoded = {tile for tile in list(made)[:28] if tile.size % 34 == 0}  # whole blocks of Q8_0
    touch(weights, TOUCHES["hard link"])
    refold.convert(weights.parent, tmp_path / "out", **JOBS["quantized"])
    assert len(encoded) > 10
    assert {made[tile] for tile in encoded} == {1}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("share", [0.1, 0.8])
def test_other_bytes_behind_the_old_date_are_never_mixed(
    weights, tmp_path, monkeypatch, job, share
):
    place = int(share * weights.stat().st_size) | 1
    refold.convert(weights.parent, tmp_path / "before", **JOBS[job])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("refold.write.local_destination.publish", lambda *arguments: interrupt())
        refold.convert(weights.parent, tmp_path / "out", **JOBS[job])
    touch(weights, lambda path: rewrite(path, place))
    report = refold.convert(weights.parent, tmp_path / "out", **JOBS[job])
    refold.convert(weights.parent, tmp_path / "after", **JOBS[job])
    assert contents(tmp_path / "out") == contents(tmp_path / "after")
    assert contents(tmp_path / "out") != contents(tmp_path / "before")
    assert "Started afresh" in report.notes[-1]


def test_a_source_that_is_touched_without_end_stops_the_job(weights, tmp_path, monkeypatch):
    stamps = itertools.count()
    monkeypatch.setattr(local, "_stamp", lambda *arguments: str(next(stamps)))
    with pytest.raises(refold.RefoldError, match="permissions or links"):
        refold.convert(weights.parent, tmp_path / "out")
