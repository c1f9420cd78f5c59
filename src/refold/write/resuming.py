"""Checking an earlier run's work, and the sources that it rests on, before carrying on from it."""

from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_64_intdigest

from refold.basics.sizes import format_size
from refold.basics.threads import ordered_map
from refold.storage.blob import Blob
from refold.storage.local import LocalFile
from refold.storage.read_log import Read, file_key, parse_reads
from refold.tensors.notes import Notes
from refold.write.executor import repair
from refold.write.journal import Done
from refold.write.options import Run
from refold.write.staging import Stage

CHANGED_SOURCE = "Started afresh, since the earlier work no longer matched the source."


def carry_on(stage: Stage, stamps: dict[str, str], notes: Notes, run: Run) -> None:
    """Repair the work that `stage` has, or drop it if a source has changed behind its old date."""
    done = stage.done
    touched, done.stamps = touched_paths(done.stamps, stamps), stamps
    if not done.size:
        return
    if not touched or reads_still_hold(stage.journal.reads(done), touched, run):
        # The kernel copies without a read, so there a changed source shows as a repair.
        with stage.plan.reads.paused():
            progress = run.start_step("checking earlier work")
            repaired = repair(stage, run.thread_count, progress, doubt_copies=bool(touched))
        if not (touched and repaired):
            note_carrying_on(done.size, repaired, notes)
            return
    notes.add("info", CHANGED_SOURCE)
    stage.done = Done(stamps=stamps)


def touched_paths(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Return the local sources that have other stamps than before."""
    return [path for path, stamp in now.items() if before.get(path) != stamp]


def note_carrying_on(kept: int, repaired: int, notes: Notes) -> None:
    notes.add("info", f"Carried on from an earlier run, which had written {format_size(kept)}.")
    if repaired:
        notes.add(
            "warning",
            f"{format_size(repaired)} of the earlier run's work had been damaged since, and was "
            "written again. If nothing touched those files, check the disk.",
        )


def reads_still_hold(records: bytes | None, paths: list[str], run: Run) -> bool:
    """Return whether each logged read of these files gives the same bytes again."""
    if records is None:
        return False
    files = {file_key(path): Blob.of(LocalFile(Path(path))) for path in paths}

    def reads() -> Iterator[Read]:
        return (read for read in parse_reads(records) if read.file_key in files)

    def repeat(read: Read) -> tuple[int, bool]:
        rows = files[read.file_key].gather(read.offsets, read.width)
        return read.size, xxh3_64_intdigest(rows.data) == read.checksum

    checked, total = 0, sum(read.size for read in reads())
    progress = run.start_step("checking the source")
    for size, holds in ordered_map(repeat, reads(), run.thread_count, memory=lambda x: x.size):
        if not holds:
            return False
        checked += size
        if progress:
            progress(checked, total)
    return True
