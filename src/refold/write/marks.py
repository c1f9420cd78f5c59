"""Tells a file that refold wrote into a folder from one that a user put there or has edited.

The mark is the fraction of a second in the file's modification time, so it changes no byte of the
output and any edit erases it. A filesystem with coarser times holds no marks.
"""

import os
import zlib
from contextlib import suppress
from pathlib import Path

_SECOND, _STEP = 10**9, 100  # nanoseconds; NTFS counts in hundreds


def mark(folder: Path, name: str) -> None:
    status = (folder / name).stat()
    seconds = status.st_mtime_ns // _SECOND - 1  # never in the future
    modified = seconds * _SECOND + _fraction(name, status.st_size, seconds)
    with suppress(PermissionError):  # network shares may forbid it
        os.utime(folder / name, ns=(status.st_atime_ns, modified))


def is_marked(folder: Path, name: str) -> bool:
    status = (folder / name).lstat()
    seconds, fraction = divmod(status.st_mtime_ns, _SECOND)
    return fraction == _fraction(name, status.st_size, seconds)


def _fraction(name: str, size: int, seconds: int) -> int:
    return zlib.crc32(os.fsencode(f"{name} {size} {seconds}")) % (_SECOND // _STEP) * _STEP
