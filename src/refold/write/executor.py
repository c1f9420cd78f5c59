"""Runs a plan's tiles, and syncs and records them as they finish."""

import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path

from refold.basics.threads import Progress, ordered_map
from refold.storage.local import LocalFolder
from refold.storage.system import sync
from refold.tensors.tally import Tally
from refold.write.disk import read_at, write_at
from refold.write.journal import Done
from refold.write.plan import Outcome, Plan, Tile, bundles
from refold.write.staging import Stage
from refold.write.tiles import repair_tile, write_bundle

Runner = Callable[[Plan, Path, Iterator[Tile]], Generator[Outcome, None, None]]  # in order

_MOST_UNSYNCED = 128 * 2**20
_SECONDS_BETWEEN_SYNCS = 1.0


def on_threads(threads: int) -> Runner:
    def run(plan: Plan, folder: Path, tiles: Iterator[Tile]) -> Generator[Outcome, None, None]:
        write = partial(write_bundle, plan, folder)
        results = ordered_map(write, bundles(tiles), threads, memory=lambda b: _memory_for(*b))
        with closing(results):
            for outcomes in results:
                yield from outcomes

    return run


def _memory_for(*tiles: Tile) -> int:
    """Return their bytes, and as many again for the values that they are made from."""
    return 2 * sum(tile.size for tile in tiles)


def _sync_and_forget(stage: Stage, files: Iterable[int]) -> None:
    """Put the files with these numbers on the disk, and free their cached pages."""
    for number in files:
        sync(stage.folder / stage.plan.files[number].name, forget=True)


def repair(stage: Stage, threads: int, progress: Progress | None, doubt_copies: bool) -> int:
    """Check what an earlier run wrote, and return how many bytes had to be written again.

    With `doubt_copies`, a tile that is a copy is compared with its origin whatever its checksum.
    """
    plan, folder, done, total = stage.plan, stage.folder, stage.done, stage.plan.tile_total
    for number, file in enumerate(plan.files):
        for gap in filter(None, plan.gaps(number)):
            if any(read_at(folder / file.name, gap.start, len(gap))):
                write_at(folder / file.name, [(gap.start, bytes(len(gap)))])

    def check(item: tuple[Tile, int | None]) -> tuple[Tile, bool]:
        tile, checksum = item
        file = plan.files[tile.file]
        if doubt_copies and file.segments[tile.segment].tensor.stored_run(tile.rows, tile.cols):
            checksum = None
        rewritten = repair_tile(plan, folder, tile, checksum)
        # A finished file's patch may lie over a tile, and is written again too.
        patched = file.patch and not file.segments[tile.segment].crc and done.size == total
        return tile, rewritten and not patched

    checksums = chain(stage.journal.checksums(), repeat(None))
    items = zip(islice(plan.tiles(), done.tiles), checksums, strict=False)
    checked = repaired = 0
    cached: Counter[int] = Counter()  # the bytes read of each file, which would fill the cache
    for tile, damaged in ordered_map(check, items, threads, memory=lambda x: _memory_for(x[0])):
        checked, repaired = checked + tile.size, repaired + tile.size * damaged
        cached[tile.file] += tile.size
        if cached.total() >= _MOST_UNSYNCED:
            _sync_and_forget(stage, cached)
            cached.clear()
        if progress:
            progress(checked, done.size)
    return repaired


def execute(
    stage: Stage,
    runner: Runner,
    threads: int,
    progress: Progress | None,
    check: Callable[[Tally], None],
) -> None:
    """Write and sync whatever `stage.done` does not cover yet. `check` may refuse a tile."""
    plan, done, total = stage.plan, stage.done, stage.plan.tile_total
    remaining = islice(plan.tiles(), done.tiles, None)
    with (
        closing(_Recorder(stage)) as recorder,
        closing(runner(plan, stage.folder, remaining)) as run,
    ):
        for outcome in run:
            check(outcome.tally)
            recorder.add(outcome)
            if progress:
                progress(done.size, total)

    def finish(number: int) -> None:
        file = plan.files[number]
        if file.patch:
            crcs = [done.crc(number, segment) for segment in range(len(file.segments))]
            write_at(stage.folder / file.name, file.patch(LocalFolder(stage.folder), crcs))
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
        self.checksums: list[int] = []
        self.unsynced, self.since, self.whole = 0, time.monotonic(), True

    def add(self, outcome: Outcome) -> None:
        self.whole = False  # Ctrl-C may strike halfway through these updates
        self.files.add(outcome.tile.file)
        self.checksums.append(outcome.checksum)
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
        self.whole = False
        reads = self.stage.plan.reads.drain()
        self.stage.done.add_reads(reads)
        stretch = (self.stage.done.copy(), self.files, self.checksums, reads)
        self.saving = self.pool.submit(self._save, *stretch)
        self.files, self.checksums, self.unsynced, self.since = set(), [], 0, time.monotonic()
        self.whole = True

    def _save(self, done: Done, files: set[int], checksums: list[int], reads: bytes) -> None:
        _sync_and_forget(self.stage, files)
        self.stage.journal.save(done, checksums, reads)
