"""A place that holds named files, and the source that a user points at."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, TypeVar, cast

from refold.errors import RefoldError
from refold.storage.blob import Blob

_Result = TypeVar("_Result")


class Folder(ABC):
    """Paths are relative and use `/`. Listings and open files are remembered."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._listings: dict[str, dict[str, None]] = {}
        self._blobs: dict[str, Blob] = {}

    @abstractmethod
    def _list(self, path: str) -> list[str]:
        """The entries of a subfolder ("" for this one); empty if it does not exist."""

    @abstractmethod
    def _open(self, path: str) -> Blob: ...

    def names(self, path: str = "") -> list[str]:
        """Sorted entries of a subfolder. Those of folders end in `/`."""
        return list(self._listing(path.strip("/")))

    def has(self, path: str) -> bool:
        """Whether this file exists, or this folder when `path` ends in `/`."""
        parent = path.rstrip("/").rpartition("/")[0]
        return path.removeprefix(f"{parent}/") in self._listing(parent)

    def open(self, path: str) -> Blob:
        if path not in self._blobs:
            safe = self.confined(path)
            if not self.has(safe):
                raise RefoldError(f"{self.name}: {path} is missing. Download or copy it again.")
            self._blobs[path] = self._open(safe)
        return self._blobs[path]

    def sub(self, path: str) -> Folder:
        return _Subfolder(self, self.confined(path))

    def confined(self, path: str) -> str:
        """`path` in plain form. Paths come from untrusted files, and may not leave the folder."""
        windows = PureWindowsPath(path)
        if windows.anchor or ".." in windows.parts or "\0" in path:
            raise RefoldError(f"{self.name}: the path {path!r} leads outside the checkpoint.")
        return str(PurePosixPath(path))

    def _listing(self, path: str) -> dict[str, None]:
        if path not in self._listings:
            names = self._list(self.confined(path) if path else "")
            self._listings[path] = dict.fromkeys(sorted(names))
        return self._listings[path]


class _Subfolder(Folder):
    def __init__(self, parent: Folder, path: str) -> None:
        super().__init__(f"{parent.name}/{path}")
        self.parent, self.path = parent, path

    def _list(self, path: str) -> list[str]:
        return self.parent.names(f"{self.path}/{path}")

    def _open(self, path: str) -> Blob:
        return self.parent.open(f"{self.path}/{path}")


def entries_under(paths: list[str], folder: str) -> list[str]:
    """One level of a flat list of paths, in the form of `Folder.names`."""
    prefix = f"{folder}/" if folder else ""
    inside = (path.removeprefix(prefix) for path in paths if path.startswith(prefix))
    return list({"".join(path.partition("/")[:2]) for path in inside if path})


@dataclass
class Source:
    """A folder, and the file in it when the user named one."""

    folder: Folder
    file: str | None = None
    _parsed: dict[Callable[..., Any], Any] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return f"{self.folder.name}/{self.file}" if self.file else self.folder.name

    def once(self, parse: Callable[[Source], _Result]) -> _Result:
        """`parse(self)`, remembered, so that detection and reading share their work."""
        if parse not in self._parsed:
            self._parsed[parse] = parse(self)
        return cast(_Result, self._parsed[parse])
