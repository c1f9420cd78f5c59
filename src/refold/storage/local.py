"""Files and folders on this machine."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from refold.basics.errors import RefoldError, TransientError
from refold.storage import provenance, system
from refold.storage.blob import Blob, File
from refold.storage.folder import Folder

_READS_WORTH_A_KERNEL = 512
_IN_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/[^/]+$")


class TouchedError(TransientError):
    """A file has its old size and date but another stamp, so only its bytes can tell."""


class LocalFile(File):
    """Opened for each read, so that a checkpoint may have more files than a process may hold."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path, self.name = os.path.abspath(path), name or str(path)
        require_target(path, self.name)
        try:
            with open(self.path, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                self.stamp = _stamp(file.fileno(), status)
        except OSError as error:
            raise RefoldError(f"{self.name}: cannot be read ({error.strerror}).") from error
        self.size, self.version = status.st_size, _version(status)
        sources = provenance.current()
        sources.versions[self.path], sources.stamps[self.path] = self.version, self.stamp
        self._log = sources.reads

    def read_into(self, offset: int, out: memoryview) -> None:
        with self._descriptor() as descriptor:
            self._fill(descriptor, offset, out)
        if self._log:
            self._log.add(self.path, offset, out)

    def gather(self, offsets: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        with self._descriptor() as descriptor:
            done = 0
            if len(offsets) >= _READS_WORTH_A_KERNEL:
                from refold.storage.pread_kernel import read_rows

                done = read_rows(descriptor, offsets, out)
            for offset, row in zip(offsets[done:].tolist(), out[done:], strict=True):
                self._fill(descriptor, offset, row.data)
        if self._log:
            self._log.add_rows(self.path, offsets, out)

    def copy_to(self, offset: int, size: int, target: int, target_offset: int) -> bool:
        """Try the copy. A failure may be either file's, so the plain read and write name it."""
        if not hasattr(os, "copy_file_range"):
            return False
        with self._descriptor() as descriptor, suppress(OSError):
            copied: int = os.copy_file_range(descriptor, target, size, offset, target_offset)
            return copied == size
        return False

    def _fill(self, descriptor: int, offset: int, out: memoryview) -> None:
        while len(out):
            count = system.read_some(descriptor, out, offset)
            if not count:
                raise self._change_error()
            out, offset = out[count:], offset + count

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        try:
            descriptor = system.open_descriptor(self.path, os.O_RDONLY)
            try:
                yield descriptor
                # After the read, so that a write during it shows too.
                self._require_unchanged(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise RefoldError(f"{self.name}: cannot be read ({error.strerror}).") from error

    def _require_unchanged(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if _version(status) != self.version:
            raise self._change_error()
        if _stamp(descriptor, status) != self.stamp:
            raise TouchedError(
                f"{self.name}: changed while being read, if only in its permissions or links."
            )


def _version(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"


def _stamp(descriptor: int, status: os.stat_result) -> str:
    return str(system.change_time(descriptor, status))


def require_target(path: Path, name: str) -> None:
    """Refuse a symbolic link to nothing, as a copy of a folder of the hub's cache has them."""
    if os.path.islink(path) and not os.path.exists(path):
        raise RefoldError(
            f"{name}: a link to {os.readlink(path)}, which is missing. "
            "Copy the folder again with `cp -L`."
        )


class LocalFolder(Folder):
    def __init__(self, path: Path, name: str | None = None) -> None:
        super().__init__(name or str(path))
        self.path = path

    @property
    def base_name(self) -> str:
        return os.path.basename(os.path.abspath(self.path))

    @property
    def hub_name(self) -> str | None:
        cached = _IN_HUB_CACHE.search(Path(os.path.abspath(self.path)).as_posix())
        return cached[1].replace("--", "/") if cached else None

    def _list(self, path: str) -> list[str]:
        """List files and folders, and broken links too, so that opening one says what is wrong."""
        try:
            with os.scandir(self.path / path) as entries:
                return [
                    entry.name + "/" * os.path.isdir(entry)
                    for entry in entries
                    if os.path.isfile(entry) or os.path.isdir(entry) or not os.path.exists(entry)
                ]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            name = f"{self.name}/{path}".rstrip("/")
            raise RefoldError(f"{name}: cannot be listed ({error.strerror}).") from error

    def _open(self, path: str) -> Blob:
        return Blob.of(LocalFile(self.path / path, str(Path(self.name, path))))

    def _above(self) -> Folder | None:
        return LocalFolder(Path(os.path.normpath(self.path / "..")))
