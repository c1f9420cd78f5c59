"""Files and folders on this machine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from refold.errors import RefoldError
from refold.storage import provenance
from refold.storage.blob import Blob, File
from refold.storage.folder import Folder

_READS_WORTH_A_KERNEL = 512


class LocalFile(File):
    """Opened for each read, so that a checkpoint may have more files than a process may hold."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path, self.name = os.path.abspath(path), name or str(path)
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise RefoldError(f"{self.name}: cannot be read ({error.strerror}).") from error
        self.size, self.modified = status.st_size, status.st_mtime_ns
        provenance.record(self.path, f"{self.size} {self.modified} {status.st_ctime_ns}")

    def read_into(self, offset: int, out: memoryview) -> None:
        with self._descriptor() as descriptor:
            self._fill(descriptor, offset, out)

    def gather(self, offsets: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        with self._descriptor() as descriptor:
            done = 0
            if len(offsets) >= _READS_WORTH_A_KERNEL:
                from refold.storage.pread_kernel import read_rows

                done = read_rows(descriptor, offsets, out)
            for offset, row in zip(offsets[done:].tolist(), out[done:], strict=True):
                self._fill(descriptor, offset, row.data)

    def _fill(self, descriptor: int, offset: int, out: memoryview) -> None:
        while len(out):
            count = os.preadv(descriptor, [out], offset)
            if not count:
                raise self._changed()
            out, offset = out[count:], offset + count

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                status = os.fstat(descriptor)
                if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
                    raise self._changed()
                yield descriptor
            finally:
                os.close(descriptor)
        except OSError as error:
            raise RefoldError(f"{self.name}: cannot be read ({error.strerror}).") from error

    def _changed(self) -> RefoldError:
        return RefoldError(f"{self.name}: changed while it was being read. Run the job again.")


class LocalFolder(Folder):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path = path

    def _list(self, path: str) -> list[str]:
        try:
            with os.scandir(self.path / path) as entries:
                return [
                    entry.name + "/" * entry.is_dir()
                    for entry in entries
                    if entry.is_dir() or entry.is_file()
                ]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise RefoldError(f"{self.name}: cannot be listed ({error.strerror}).") from error

    def _open(self, path: str) -> Blob:
        return Blob.of(LocalFile(self.path / path))
