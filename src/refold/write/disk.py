"""The system calls that writing needs."""

import ctypes
import fcntl
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from refold.storage.blob import Blob

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD on Linux; RENAME_EXCHANGE, or RENAME_SWAP on macOS


def write_at(path: Path, pieces: Iterable[tuple[int, bytes | memoryview]]) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        for offset, data in pieces:
            rest = memoryview(data)
            while len(rest):
                rest = rest[os.pwrite(descriptor, rest, offset + len(data) - len(rest)) :]
    finally:
        os.close(descriptor)


def copy_at(path: Path, offset: int, source: Blob) -> bool:
    """Have the kernel copy or share a range of another file. False if it cannot."""
    descriptor = os.open(path, os.O_WRONLY)
    try:
        return source.file.copy_to(source.start, source.size, descriptor, offset)
    finally:
        os.close(descriptor)


def read_at(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def sync(path: Path, *, forget: bool = False) -> None:
    """`forget` frees the file's cached pages, so that the next writes reuse them."""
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


def exchange(a: Path, b: Path) -> bool:
    """Swap two paths in one step. False if this system or filesystem cannot."""
    library, first, second = ctypes.CDLL(None), os.fsencode(a), os.fsencode(b)
    if hasattr(library, "renameat2"):
        return not library.renameat2(_CURRENT_FOLDER, first, _CURRENT_FOLDER, second, _EXCHANGE)
    return hasattr(library, "renamex_np") and not library.renamex_np(first, second, _EXCHANGE)
