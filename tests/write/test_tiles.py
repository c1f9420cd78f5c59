"""The fast paths of writing give the bytes of the plain one, and keep to the memory budget."""

import errno
import os
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import refold
from refold.basics import threads
from refold.storage.blob import Blob
from refold.tensors import ops, views
from refold.tensors.codec import I32
from refold.tensors.leaves import Stored
from refold.write import local_destination, plan, ray_runner, tiles
from tests.release import inputs
from tests.support.arrays import load_file
from tests.support.files import contents
from tests.write.killing import claim_of

pytestmark = pytest.mark.skipif(not hasattr(os, "copy_file_range"), reason="needs Linux")


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "TILE_BYTES", 20_000)
    monkeypatch.setattr(tiles, "_WORTH_A_COPY", 1000)
    inputs.model(tmp_path / "source", "mixtral", torch_dtype="float16")
    return tmp_path / "source"


def patch_copies(monkeypatch, before=lambda size: size):
    """Return the list of the sizes that the kernel copied. `before` may change each request."""
    sizes, copy = [], os.copy_file_range

    def recorded(origin, target, size, *offsets):
        sizes.append(copy(origin, target, before(size), *offsets))
        return sizes[-1]

    monkeypatch.setattr(os, "copy_file_range", recorded)
    return sizes


def test_unchanged_ranges_do_not_pass_through_python(source, tmp_path, monkeypatch):
    copied = patch_copies(monkeypatch)
    report = refold.convert(source, tmp_path / "out", max_shard_size="300KB")
    assert sum(copied) > 0.98 * report.bytes
    shards = (load_file(file) for file in (tmp_path / "out").glob("*.safetensors"))
    written = {name: values for shard in shards for name, values in shard.items()}
    np.testing.assert_equal(written, load_file(source / "model.safetensors"))


def another_filesystem(size):
    raise OSError(errno.EXDEV, "Invalid cross-device link")


@pytest.mark.parametrize("hindrance", [another_filesystem, lambda size: size // 2])
@pytest.mark.parametrize("flags", [{"experts": "fused"}, {"to": "gguf"}])
def test_a_copy_that_fails_or_falls_short(source, tmp_path, monkeypatch, hindrance, flags):
    refold.convert(source, tmp_path / "copied", **flags)
    patch_copies(monkeypatch, hindrance)
    refold.convert(source, tmp_path / "written", **flags)
    assert contents(tmp_path / "written") == contents(tmp_path / "copied")


def test_a_source_that_changes_under_a_copy_stops_the_job(source, tmp_path, monkeypatch):
    def rewrite(size):
        with (source / "model.safetensors").open("r+b") as file:
            file.seek(-2, os.SEEK_END)
            file.write(b"\1\2")
        return size

    monkeypatch.setattr(tiles, "tile_bytes", lambda plan, tile: bytes(tile.size))  # reads nothing
    patch_copies(monkeypatch, rewrite)
    with pytest.raises(refold.RefoldError, match="changed"):
        refold.convert(source, tmp_path / "out")


def test_a_copied_range_is_checked_on_resuming(source, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(local_destination, "publish", interrupt)
        refold.convert(source, tmp_path / "out")
    with (claim_of(tmp_path / "out") / "new/model.safetensors").open("r+b") as file:
        file.seek(50_000)
        file.write(bytes(8))
    assert "damaged" in refold.convert(source, tmp_path / "out").warnings[-1]
    assert refold.diff(source, tmp_path / "out").verdict == "identical"


@pytest.mark.parametrize("rows", [range(3, 640), np.r_[700:300:-1, 0:290]], ids=["run", "mixed"])
def test_a_transposed_tensor_is_read_in_strips(monkeypatch, rows):
    monkeypatch.setattr(views, "_STRIP_BYTES", 1)
    values = np.arange(701 * 613, dtype=np.int32).reshape(701, 613)
    base = Stored(Blob.holding(values.tobytes()), values.shape, I32)
    turned = ops.transpose(ops.take(base, 0, rows))
    part = turned.read(range(5, 608), range(turned.cols), I32.dtype)
    np.testing.assert_array_equal(part, values[list(rows), 5:608].T)


def test_large_items_wait_for_memory_and_small_ones_do_not(monkeypatch):
    monkeypatch.setattr(threads, "_MEMORY_BUDGET", 100)
    running, peaks, all_eight = [], [], threading.Barrier(8, timeout=60)

    def hold(size):
        running.append(size)
        peaks.append(sum(running))
        time.sleep(0.005)
        running.remove(size)
        return size

    sizes = [40] * 12 + [250] + [30] * 12
    assert list(threads.ordered_map(hold, sizes, 8, memory=int)) == sizes
    assert [peak for peak in peaks if peak > 100] == [250]
    places = threads.ordered_map(lambda size: all_eight.wait(), [12] * 8, 8, memory=int)
    assert sorted(places) == list(range(8))


def test_a_ray_worker_must_have_the_same_build(source, tmp_path, monkeypatch):
    """Tasks run in this process, on a stand-in for Ray."""
    ray = SimpleNamespace(
        is_initialized=lambda: True,
        cloudpickle=pytest.importorskip("ray.cloudpickle"),
        put=lambda value: value,
        get=lambda value: value,
        remote=lambda **options: lambda task: SimpleNamespace(remote=task),
        cluster_resources=dict,
        exceptions=SimpleNamespace(RayTaskError=(), RayError=()),
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    refold.convert(source, tmp_path / "out", ray="stand-in")
    assert refold.diff(source, tmp_path / "out").verdict == "identical"
    monkeypatch.setattr(ray_runner, "build_digest", iter(["driver", "worker"]).__next__)
    with pytest.raises(refold.RefoldError, match="another build"):
        refold.convert(source, tmp_path / "other", ray="stand-in")
