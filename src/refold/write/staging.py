"""The work folder, in which a result is built before it is renamed into place."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from refold.basics.errors import RefoldError, TransientError
from refold.write.disk import sync
from refold.write.journal import Done, Journal
from refold.write.plan import Plan
from refold.write.publishing import restore_set_aside

# After these the same command may succeed, so its work is kept.
_RESUMABLE = (OSError, TransientError, KeyboardInterrupt, SystemExit, MemoryError)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # as on some cluster filesystems
_LOCK, _RESULT, _CLAIM = "lock", "new", "run-"


@dataclass(frozen=True)
class Stage:
    """The plan's files at their full size in `folder`, of which `done` is already written."""

    plan: Plan
    folder: Path
    journal: Journal
    done: Done

    @property
    def result(self) -> Path:
        """The path at which the written checkpoint opens."""
        folder = Path(os.path.normpath(self.folder))
        return folder if self.plan.in_folder else folder / self.plan.files[0].name

    def require_intact(self) -> None:
        if not _has_planned_files(self.folder, self.plan):
            work = os.path.normpath(self.folder.parent)
            raise RefoldError(f"{work}: was removed or changed while the job ran. Run it again.")


@contextmanager
def staged(plan: Plan, work: Path, job: str) -> Iterator[Stage]:
    """`job` is the fingerprint that an earlier run must share for its work to be kept."""
    with _locked(work):
        restore_set_aside(work)
        ours = _claim(work)
        try:
            yield _resumed(plan, ours, job) or _fresh(plan, ours, job)
        except _RESUMABLE:
            raise
        except BaseException:
            _remove(ours)
            raise
        _remove(ours)


def _claim(work: Path) -> Path:
    """Return a path to the work folder that leads through a subfolder of this run's own.

    Once the work folder is removed, or claimed by a later run, that path leads nowhere. So a
    suspended job or a stray Ray task cannot write into another job's files, or publish them.
    """
    for earlier in work.glob(f"{_CLAIM}*"):
        earlier.rmdir()
    claim = work / f"{_CLAIM}{os.urandom(8).hex()}"
    claim.mkdir()
    return claim / os.pardir


def _remove(ours: Path) -> None:
    if ours.exists():
        shutil.rmtree(os.path.normpath(ours), ignore_errors=True)


def _journal(folder: Path, job: str) -> Journal:
    # After an exchange the older DST has this folder's name, but not its inode.
    return Journal(folder.parent, f"{job} {folder.stat().st_ino}")


def _has_planned_files(folder: Path, plan: Plan) -> bool:
    paths = [(folder / file.name, file.size) for file in plan.files]
    return all(path.is_file() and path.stat().st_size == size for path, size in paths)


def _resumed(plan: Plan, work: Path, job: str) -> Stage | None:
    folder = work / _RESULT
    if not _has_planned_files(folder, plan):
        return None
    journal = _journal(folder, job)
    if (done := journal.load()) is None:
        return None
    planned = {folder / file.name for file in plan.files}
    for stray in [path for path in folder.rglob("*") if path.is_file() and path not in planned]:
        stray.unlink()
    return Stage(plan, folder, journal, done)


def _fresh(plan: Plan, work: Path, job: str) -> Stage:
    for stale in sorted(work.iterdir(), key=Path.is_dir):  # the journal goes first
        if stale.name != _LOCK and not stale.name.startswith(_CLAIM):
            shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
    sync(work)
    folder = work / _RESULT
    folder.mkdir()
    for file in plan.files:
        for inner in reversed(Path(file.name).parents):
            (folder / inner).mkdir(exist_ok=True)
        with (folder / file.name).open("xb") as created:
            created.truncate(file.size)
    return Stage(plan, folder, _journal(folder, job), Done())


@contextmanager
def _locked(work: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so a killed job never blocks the next."""
    work.mkdir(parents=True, exist_ok=True)
    with (work / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = os.path.samestat(os.fstat(lock.fileno()), os.stat(work / _LOCK))
        except (BlockingIOError, FileNotFoundError):
            ours = False
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            ours = True  # the claim still keeps two jobs apart
        if not ours:
            raise RefoldError(f"{work}: another job is writing there. Wait, or choose another DST.")
        yield
