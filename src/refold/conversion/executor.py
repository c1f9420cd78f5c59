"""Runs a plan's tiles, and syncs and records them as they finish."""

import time
import zlib
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from refold.conversion.disk import sync, write_at
from refold.conversion.journal import Done
from refold.conversion.plan import Outcome, Plan, Tile
from refold.conversion.staging import Stage
from refold.lazy.tally import counting
from refold.threads import ordered_map

Progress = Callable[[int, int], None]  # bytes done, bytes in all
Runner = Callable[[Plan, Path, Iterator[Tile]], Generator[Outcome, None, None]]  # in order

_MOST_UNSYNCED = 128 * 2**20
_SECONDS_BETWEEN_SYNCS = 1.0


def run_tile(plan: Plan, folder: Path, tile: Tile) -> Outcome:
    file = plan.files[tile.file]
    segment = file.segments[tile.segment]
    with counting() as tally:
        values = segment.tensor.read(tile.rows, tile.cols, segment.tensor.codec.value_type)
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    assert len(data) == tile.size
    write_at(folder / file.name, [(tile.offset, data)])
    return Outcome(tile, zlib.crc32(data) if segment.crc else None, tally)


def on_threads(threads: int) -> Runner:
    return lambda plan, folder, tiles: ordered_map(partial(run_tile, plan, folder), tiles, threads)


def execute(stage: Stage, runner: Runner, threads: int, progress: Progress | None) -> None:
    """Write and sync whatever `stage.done` does not cover yet."""
    plan, done, total = stage.plan, stage.done, stage.plan.tile_total
    remaining = islice(plan.tiles(), done.tiles, None)
    with (
        closing(_Recorder(stage)) as recorder,
        closing(runner(plan, stage.folder, remaining)) as run,
    ):
        for outcome in run:
            recorder.add(outcome)
            if progress:
                progress(done.size, total)

    def finish(number: int) -> None:
        file = plan.files[number]
        if file.patch:
            crcs = [done.crc(number, segment) for segment in range(len(file.segments))]
            write_at(stage.folder / file.name, file.patch(stage.folder, crcs))
        sync(stage.folder / file.name)

    for _ in ordered_map(finish, range(len(plan.files)), threads):
        pass


class _Recorder:
    """Syncs one stretch of tiles while the next is written, so the disk and the CPU both work.

    Writing waits when it is two stretches ahead. That bounds what a kill can lose.
    """

    def __init__(self, stage: Stage) -> None:
        self.stage, self.pool = stage, ThreadPoolExecutor(1)
        self.stretch = min(_MOST_UNSYNCED, max(stage.plan.size // 32, 2 * stage.plan.tile_bytes))
        self.saving: Future[None] = self.pool.submit(lambda: None)
        self.files: set[int] = set()
        self.unsynced, self.since, self.whole = 0, time.monotonic(), True

    def add(self, outcome: Outcome) -> None:
        self.whole = False  # Ctrl-C may strike halfway through these updates
        self.files.add(outcome.tile.file)
        self.stage.done.add(outcome)
        self.unsynced += outcome.tile.size
        self.whole = True
        if self.unsynced >= self.stretch or time.monotonic() - self.since > _SECONDS_BETWEEN_SYNCS:
            self._start_saving()

    def close(self) -> None:
        """Keep what was written, also on the way out of a failure."""
        with self.pool:
            # After a failed sync a second one may succeed although the data is lost.
            self.saving.result()
            if self.whole:
                self._start_saving()
                self.saving.result()

    def _start_saving(self) -> None:
        self.saving.result()
        self.saving = self.pool.submit(self._save, self.stage.done.copy(), set(self.files))
        self.files, self.unsynced, self.since = set(), 0, time.monotonic()

    def _save(self, done: Done, files: set[int]) -> None:
        for number in files:
            sync(self.stage.folder / self.stage.plan.files[number].name, forget=True)
        self.stage.journal.save(done)
