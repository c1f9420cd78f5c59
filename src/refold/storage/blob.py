"""Byte ranges of files. Parsers take a range and return ranges, so archives need no unpacking."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refold.basics.errors import RefoldError


class File(ABC):
    """Positioned reads, safe from many threads."""

    name: str
    size: int

    @abstractmethod
    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill `out` from `offset`, or raise RefoldError."""

    def gather(self, offsets: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        """Fill each row of `out` from its offset."""
        for offset, row in zip(offsets.tolist(), out, strict=True):
            self.read_into(offset, row.data)

    def copy_to(self, offset: int, size: int, target: int, target_offset: int) -> bool:
        """Have the kernel copy a range to an open file. False if the caller must do it instead."""
        return False

    def _change_error(self) -> RefoldError:
        return RefoldError(f"{self.name}: changed while it was being read. Run the job again.")


class MemoryFile(File):
    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.size, self.data = name, len(data), data

    def read_into(self, offset: int, out: memoryview) -> None:
        out[:] = memoryview(self.data)[offset : offset + len(out)]


@dataclass(frozen=True, slots=True)
class Blob:
    """A range of a file. `name` is what an error calls it."""

    file: File
    start: int
    size: int
    name: str

    @staticmethod
    def of(file: File) -> Blob:
        return Blob(file, 0, file.size, file.name)

    @staticmethod
    def holding(data: bytes, name: str = "") -> Blob:
        return Blob.of(MemoryFile(name, data))

    def part(self, offset: int, size: int, name: str | None = None) -> Blob:
        self._check(offset, size)
        return Blob(self.file, self.start + offset, size, name or self.name)

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        size = self.size - offset if size is None else size
        self._check(offset, size)
        out = bytearray(size)
        self.read_into(offset, memoryview(out))
        return bytes(out)

    def head(self, size: int) -> bytes:
        return self.read(0, min(size, self.size))

    def read_into(self, offset: int, out: memoryview) -> None:
        self._check(offset, len(out))
        if len(out):
            self.file.read_into(self.start + offset, out)

    def gather(self, offsets: NDArray[np.int64], width: int) -> NDArray[np.uint8]:
        """Return `width` bytes from each offset, one row each."""
        out = np.empty((len(offsets), width), np.uint8)
        if out.size:
            first = int(offsets.min())
            self._check(first, int(offsets.max()) - first + width)
            self.file.gather(offsets + self.start, out)
        return out

    def stream(self) -> io.BufferedReader:
        """Return a seekable file object, for the standard library's parsers."""
        return io.BufferedReader(_Stream(self))

    def _check(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise RefoldError(
                f"{self.name}: truncated or damaged. It has {self.size:,} bytes, but its contents "
                f"reach byte {offset + size:,}. Download or copy it again."
            )


class _Stream(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self.blob, self.position = blob, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.position, self.blob.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self.blob.size - self.position))
        if count:
            self.blob.read_into(self.position, memoryview(buffer)[:count])
        self.position += count
        return count
