"""The work folder, in which a result is built before it is renamed into place."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import portalocker

from refold.basics.errors import RefoldError, TransientError
from refold.storage.system import remove_tree, rename, sync
from refold.write.disk import create
from refold.write.journal import Done, Journal
from refold.write.plan import Plan
from refold.write.publishing import RESULT, SET_ASIDE, undo_renames

# After these the same command may succeed, so its work is kept.
RESUMABLE = (OSError, TransientError, KeyboardInterrupt, SystemExit, MemoryError)
_LOCK, _CLAIM = "lock", "run-"


@dataclass
class Stage:
    """The plan's files at their full size in `folder`, of which `done` is already written."""

    plan: Plan
    folder: Path
    journal: Journal
    done: Done

    @property
    def result(self) -> Path:
        """The path at which the written checkpoint opens."""
        return self.folder if self.plan.in_folder else self.folder / self.plan.files[0].name

    def require_intact(self) -> None:
        if not _has_planned_files(self.folder, self.plan):
            work = self.folder.parents[1]
            raise RefoldError(f"{work}: was removed or changed while the job ran. Run it again.")


@contextmanager
def claiming(work: Path, *, resumable: bool = True) -> Iterator[Path]:
    """Lock a work folder, and yield the subfolder that holds the work, under a name of our own.

    Once the work folder is removed, or claimed by a later run, that path leads nowhere. So a
    suspended job or a stray Ray task cannot write into another job's files, or publish them.
    """
    with ExitStack() as once_unlocked, _locking(work):
        claim = _claim(work)
        try:
            yield claim
        except BaseException as error:
            if not (resumable and isinstance(error, RESUMABLE)):
                _remove(claim, once_unlocked)
            raise
        _remove(claim, once_unlocked)


def recover_from_kill(work: Path) -> None:
    """Undo the renames of a run that was killed halfway through them."""
    if any(work.glob(f"{_CLAIM}*/{SET_ASIDE}")):
        with _locking(work):
            _claim(work)


def open_stage(plan: Plan, claim: Path, job: str) -> Stage:
    """Carry on from an earlier run that had the fingerprint `job`, or else start afresh."""
    return _resume(plan, claim, job) or _start_afresh(plan, claim, job)


def _claim(work: Path) -> Path:
    claim = work / f"{_CLAIM}{os.urandom(6).hex()}"
    earlier = next(work.glob(f"{_CLAIM}*"), None)
    rename(earlier, claim) if earlier else claim.mkdir()
    undo_renames(claim)
    return claim


def _remove(claim: Path, once_unlocked: ExitStack) -> None:
    """Remove the work folder, unless it is another run's now, or holds an older DST for a time."""
    if claim.exists() and not any(claim.glob(f"{SET_ASIDE}/*")):
        remove_tree(claim)  # this may take long, so the receipts go after it
        remove_tree(claim.parent)
        if (claim.parent / _LOCK).exists():  # Windows removes no file that is open
            once_unlocked.callback(_remove_lock, claim.parent)


def _remove_lock(work: Path) -> None:
    with suppress(OSError):
        (work / _LOCK).unlink()
        work.rmdir()


def _journal(folder: Path, job: str) -> Journal:
    # After an exchange the older DST has this folder's name, but not its inode.
    return Journal(folder.parent, f"{job} {folder.stat().st_ino}")


def _has_planned_files(folder: Path, plan: Plan) -> bool:
    paths = [(folder / file.name, file.size) for file in plan.files]
    return all(path.is_file() and path.stat().st_size == size for path, size in paths)


def _resume(plan: Plan, claim: Path, job: str) -> Stage | None:
    folder = claim / RESULT
    if not _has_planned_files(folder, plan):
        return None
    journal = _journal(folder, job)
    if (done := journal.load()) is None:
        return None
    planned = {folder / file.name for file in plan.files}
    for stray in [path for path in folder.rglob("*") if path.is_file() and path not in planned]:
        stray.unlink()
    return Stage(plan, folder, journal, done)


def _start_afresh(plan: Plan, claim: Path, job: str) -> Stage:
    for stale in sorted(claim.iterdir(), key=Path.is_dir):  # the journal goes first
        remove_tree(stale) if stale.is_dir() else stale.unlink()
    sync(claim)
    folder = claim / RESULT
    folder.mkdir()
    for file in plan.files:
        for inner in reversed(Path(file.name).parents):
            (folder / inner).mkdir(exist_ok=True)
        create(folder / file.name, file.size)
    return Stage(plan, folder, _journal(folder, job), Done())


@contextmanager
def _locking(work: Path) -> Iterator[None]:
    """Hold the folder's lock. The system drops it when a job is killed."""
    work.mkdir(parents=True, exist_ok=True)
    with (work / _LOCK).open("a") as lock:
        try:
            portalocker.lock(lock, portalocker.LOCK_EX | portalocker.LOCK_NB)
            ours = os.path.samestat(os.fstat(lock.fileno()), os.stat(work / _LOCK))
        except (portalocker.AlreadyLocked, FileNotFoundError):
            ours = False
        except portalocker.LockException:  # some cluster filesystems have no locks
            ours = True  # the claim still keeps two jobs apart
        if not ours:
            raise RefoldError(f"{work}: another job is writing there. Wait, or choose another DST.")
        yield
