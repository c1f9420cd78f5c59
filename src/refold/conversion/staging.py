"""Output appears whole or not at all: it is built beside DST, then renamed into place."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from refold.conversion.disk import exchange, sync
from refold.conversion.journal import Done, Journal
from refold.conversion.plan import Plan
from refold.errors import RefoldError, TransientError

# After these the same command may succeed, so its work is kept.
_RESUMABLE = (OSError, TransientError, KeyboardInterrupt, SystemExit, MemoryError)


def work_folder(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}.refold-partial")


def final_paths(plan: Plan, destination: Path) -> list[Path]:
    if plan.in_folder:
        return [destination]
    return [destination.with_name(file.name) for file in plan.files]


@dataclass(frozen=True)
class Stage:
    """The plan's files at their full size in `folder`, of which `done` is already written."""

    plan: Plan
    destination: Path
    folder: Path
    journal: Journal
    done: Done

    def publish(self) -> None:
        plan, folder = self.plan, self.folder
        for inner in {(folder / file.name).parent for file in plan.files} | {folder}:
            sync(inner)
        built = [folder] if plan.in_folder else [folder / file.name for file in plan.files]
        # Last to first: a split file is opened by its first part.
        for new, path in reversed(
            list(zip(built, final_paths(plan, self.destination), strict=True))
        ):
            if not os.path.lexists(path) or (new.is_file() and path.is_file()):
                new.replace(path)
            elif not exchange(new, path):
                old = path.rename(folder.with_name("old"))
                try:
                    new.replace(path)
                except BaseException:
                    old.rename(path)
                    raise
        sync(self.destination.parent)


@contextmanager
def staged(plan: Plan, destination: Path, job: str) -> Iterator[Stage]:
    """`job` is the fingerprint that an earlier run must share for its work to be kept."""
    work = work_folder(destination)
    with _locked(work, destination):
        if (work / "old").exists() and not os.path.lexists(destination):
            (work / "old").rename(destination)  # a run was killed between two renames
        try:
            yield _resumed(plan, destination, job) or _fresh(plan, destination, job)
        except _RESUMABLE:
            raise
        except BaseException:
            shutil.rmtree(work, ignore_errors=True)
            raise
        shutil.rmtree(work, ignore_errors=True)


def _journal(folder: Path, job: str) -> Journal:
    # After an exchange the older DST has this folder's name, but not its inode.
    return Journal(folder.with_name("journal.json"), f"{job} {folder.stat().st_ino}")


def _resumed(plan: Plan, destination: Path, job: str) -> Stage | None:
    folder = work_folder(destination) / "new"
    paths = [(folder / file.name, file.size) for file in plan.files]
    if not all(path.is_file() and path.stat().st_size == size for path, size in paths):
        return None
    journal = _journal(folder, job)
    done = journal.load()
    return None if done is None else Stage(plan, destination, folder, journal, done)


def _fresh(plan: Plan, destination: Path, job: str) -> Stage:
    work = work_folder(destination)
    (work / "journal.json").unlink(missing_ok=True)
    sync(work)
    for stale in (work / "new", work / "old"):
        if stale.is_dir():
            shutil.rmtree(stale)
        stale.unlink(missing_ok=True)
    folder = work / "new"
    for file in plan.files:
        (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / file.name).open("xb") as created:
            created.truncate(file.size)
    return Stage(plan, destination, folder, _journal(folder, job), Done())


@contextmanager
def _locked(work: Path, destination: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so a killed job never blocks the next."""
    work.mkdir(parents=True, exist_ok=True)
    with (work / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = os.path.samestat(os.fstat(lock.fileno()), os.stat(work / "lock"))
        except (BlockingIOError, FileNotFoundError):
            ours = False
        if not ours:
            raise RefoldError(
                f"{destination}: another job is writing it. Wait, or choose another DST."
            )
        yield
