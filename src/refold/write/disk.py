"""Reading and writing the files of a result at known offsets."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from refold.storage import system
from refold.storage.blob import Blob


def create(path: Path, size: int) -> None:
    """Make a new file of `size` zeros."""
    with path.open("xb", buffering=0) as file:
        system.set_size(file.fileno(), size)


def write_at(path: Path, pieces: Iterable[tuple[int, bytes | memoryview]]) -> None:
    with _writing(path) as descriptor:
        for offset, data in pieces:
            rest = memoryview(data)
            while len(rest):
                rest = rest[system.write_some(descriptor, rest, offset + len(data) - len(rest)) :]


def copy_at(path: Path, offset: int, source: Blob) -> bool:
    """Have the kernel copy or share a range of another file. Return False if it cannot."""
    with _writing(path) as descriptor:
        return source.file.copy_to(source.start, source.size, descriptor, offset)


def read_at(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


@contextmanager
def _writing(path: Path) -> Iterator[int]:
    descriptor = system.open_descriptor(path, os.O_WRONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
