"""Threads that pull tiles and write them at their offsets."""

import os
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from refold.conversion.crc import append_crc
from refold.conversion.plan import Plan, Tile
from refold.lazy.tally import Tally, counting
from refold.threads import ordered_map

Progress = Callable[[int, int], None]  # bytes done, bytes in all
_SYNC_SECONDS = 0.25


class Outcome(NamedTuple):
    tile: Tile
    crc: int
    tally: Tally


def run_tile(plan: Plan, folder: Path, tile: Tile) -> Outcome:
    file = plan.files[tile.file]
    segment = file.segments[tile.segment]
    with counting() as tally:
        values = segment.tensor.read(tile.rows, tile.cols, segment.tensor.codec.value_type)
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    assert len(data) == tile.size
    _write(folder / file.name, [(tile.offset, data)])
    return Outcome(tile, zlib.crc32(data) if segment.crc else 0, tally)


def execute(plan: Plan, folder: Path, threads: int, progress: Progress | None = None) -> Tally:
    """Write every file of the plan into `folder`, and sync them."""
    for file in plan.files:
        path = folder / file.name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as created:
            created.truncate(file.size)
    crcs = [[0] * len(file.segments) for file in plan.files]
    tally: Tally = Counter()
    done, total = 0, plan.tile_total
    with _syncing() as written:
        for outcome in ordered_map(
            lambda tile: run_tile(plan, folder, tile), plan.tiles(), threads
        ):
            tile = outcome.tile
            sums = crcs[tile.file]
            sums[tile.segment] = append_crc(sums[tile.segment], outcome.crc, tile.size)
            tally.update(outcome.tally)
            written.add(folder / plan.files[tile.file].name)
            done += tile.size
            if progress:
                progress(done, total)
    for file, sums in zip(plan.files, crcs, strict=True):
        if file.patch:
            _write(folder / file.name, file.patch(folder, sums))
        sync(folder / file.name)
    return tally


def _write(path: Path, pieces: Iterable[tuple[int, bytes | memoryview]]) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        for offset, data in pieces:
            rest = memoryview(data)
            while len(rest):
                rest = rest[os.pwrite(descriptor, rest, offset + len(data) - len(rest)) :]
    finally:
        os.close(descriptor)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _syncing() -> Iterator[set[Path]]:
    """Sync the files of a set as they are added, so that the disk works while the CPU does."""
    written: set[Path] = set()
    stop = threading.Event()

    def keep_syncing() -> None:
        while not stop.wait(_SYNC_SECONDS):
            while written:
                sync(written.pop())

    with ThreadPoolExecutor(1) as pool:
        syncer = pool.submit(keep_syncing)
        try:
            yield written
        finally:
            stop.set()
        syncer.result()
