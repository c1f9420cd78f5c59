"""Files and processes on Linux and macOS."""

import ctypes
import os
import shutil
import signal
import stat
import sys
from contextlib import suppress
from pathlib import Path

assert sys.platform != "win32"

import fcntl  # noqa: E402

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD on Linux; RENAME_EXCHANGE, or RENAME_SWAP on macOS


def open_descriptor(path: str | Path, flags: int) -> int:
    return os.open(path, flags)


def read_some(descriptor: int, out: memoryview, offset: int) -> int:
    """Read into `out` from `offset`, and return the count. No thread may share the descriptor."""
    return os.preadv(descriptor, [out], offset)


def write_some(descriptor: int, data: memoryview, offset: int) -> int:
    """Write at `offset`, and return the count. No thread may share the descriptor."""
    return os.pwrite(descriptor, data, offset)


def change_time(descriptor: int, status: os.stat_result) -> int:
    """Return when a file or its attributes last changed, which `cp -p` does not set back."""
    return status.st_ctime_ns


def set_size(descriptor: int, size: int) -> None:
    """Lengthen a file with zeros, without writing them."""
    os.ftruncate(descriptor, size)


def space_taken(status: os.stat_result) -> int:
    return status.st_blocks * 512


def sync(path: Path, *, forget: bool = False) -> None:
    """Put a file or a folder on the disk. `forget` frees its cached pages for the next writes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync leaves the data in the drive's cache
            with suppress(OSError):  # which a network share does not have
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        if forget and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def rename(origin: Path, target: Path) -> None:
    """Rename a file or a folder. A file replaces one at `target`."""
    os.replace(origin, target)


def exchange(a: Path, b: Path) -> bool:
    """Swap two paths in one step. Return False if this system or filesystem cannot."""
    library, first, second = ctypes.CDLL(None), os.fsencode(a), os.fsencode(b)
    if hasattr(library, "renameat2"):
        return not library.renameat2(_CURRENT_FOLDER, first, _CURRENT_FOLDER, second, _EXCHANGE)
    return hasattr(library, "renamex_np") and not library.renamex_np(first, second, _EXCHANGE)


def remove_tree(folder: Path) -> None:
    """Remove as much of a folder as can be removed."""
    shutil.rmtree(folder, ignore_errors=True)


def may_rename(path: Path) -> bool:
    parent = path.parent.stat()
    owners = (0, parent.st_uid, path.lstat().st_uid)
    protected = parent.st_mode & stat.S_ISVTX and os.geteuid() not in owners
    return os.access(path.parent, os.W_OK) and not protected


def is_plain_name(name: str) -> bool:
    """Return whether the system takes this name for a file's, and for nothing more."""
    return True


def exceeded_name_limit(folder: Path, name: str) -> str | None:
    """Return the greatest length of a name under `folder`, in words, if this one is longer."""
    longest = os.pathconf(folder, "PC_NAME_MAX")
    return f"{longest} bytes" if 0 < longest < len(os.fsencode(name)) else None


def with_room_below(path: Path) -> Path:
    """Return an absolute path in a form that leaves room for the names of a work folder."""
    return path


def path_in_url(text: str) -> str:
    """Return the path that the text after `file://` names."""
    return text


def is_closed_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError)


def ran_out_of_memory(status: int) -> bool:
    """Return whether a process with this exit status was ended as when memory runs out."""
    return status == -signal.SIGKILL


def crash_name(status: int) -> str | None:
    """Return what ended a process with this exit status, or None if it ended by itself."""
    return signal.strsignal(-status) if status < 0 else None
