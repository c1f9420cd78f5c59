"""A place that holds named files, and the source that a user points at."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, TypeVar, cast

from refold.basics import limits
from refold.basics.errors import RefoldError
from refold.storage import system
from refold.storage.blob import Blob

_Result = TypeVar("_Result")


@dataclass
class Findings:
    """What the user should hear about a folder, although the job can go on."""

    warnings: dict[str, None] = field(default_factory=dict)
    # Why each such file cannot be read, with its name if it is a side file.
    unreadable: dict[str, str | None] = field(default_factory=dict)

    def warn(self, text: str) -> None:
        self.warnings[text] = None


class Folder(ABC):
    """Paths are relative and use `/`. Listings and open files are remembered."""

    def __init__(self, name: str) -> None:
        self.name, self.findings = name, Findings()
        self._listings: dict[str, dict[str, None]] = {}
        self._blobs: dict[str, Blob] = {}

    @abstractmethod
    def _list(self, path: str) -> list[str]:
        """Return the entries of a subfolder ("" for this one), or none if it does not exist."""

    @abstractmethod
    def _open(self, path: str) -> Blob: ...

    def _above(self) -> Folder | None:
        return None

    @property
    def base_name(self) -> str:
        return self.name.rstrip("/").rpartition("/")[2]

    @property
    def hub_name(self) -> str | None:
        """Its name on the hub, if it is known to have one."""
        return None

    @property
    def lists_everything(self) -> bool:
        """False for a web server without index pages, whose files must be asked for by name."""
        return True

    def look_for(self, paths: Iterable[str]) -> None:
        """Make `names` show those of these files that exist, even if the folder cannot list.

        A path with a field, such as `rank{:02d}.pt`, stands for a series that counts from zero.
        """
        if self.lists_everything:
            return
        for path in paths:
            number = 0
            while self.has(path.format(number)) and "{" in path and number < limits.RANKS:
                number += 1

    def above(self) -> Folder | None:
        """Return the folder that holds this one, if there is one."""
        if above := self._above():
            above.findings = self.findings
        return above

    def names(self, path: str = "") -> list[str]:
        """Return the sorted entries of a subfolder. Those of folders end in `/`."""
        return list(self._listing(path.strip("/")))

    def has(self, path: str) -> bool:
        """Return whether this file exists, or this folder when `path` ends in `/`."""
        parent = path.rstrip("/").rpartition("/")[0]
        return path.removeprefix(f"{parent}/") in self._listing(parent)

    def open(self, path: str) -> Blob:
        if path not in self._blobs:
            safe = self.confined(path)
            if not self.has(safe):
                raise RefoldError(f"{self.name}: {path} is missing. Download or copy it again.")
            self._blobs[path] = self._open(safe)
        return self._blobs[path]

    def has_opened(self, subfolder: str) -> bool:
        """Return whether any file under this subfolder has been opened."""
        return any(path.startswith(subfolder) for path in self._blobs)

    def sub(self, path: str) -> Folder:
        return _Subfolder(self, self.confined(path))

    def confined(self, path: str) -> str:
        """Return `path` in plain form, or refuse one that would leave the folder."""
        windows = PureWindowsPath(path)
        if windows.root or ".." in windows.parts or "\0" in path:
            raise RefoldError(f"{self.name}: the path {path!r} leads outside the checkpoint.")
        if not all(map(system.is_plain_name, windows.parts)):
            raise RefoldError(f"{self.name}: the path {path!r} cannot name a file on this system.")
        return str(PurePosixPath(path))

    def _listing(self, path: str) -> dict[str, None]:
        if path not in self._listings:
            names = self._list(self.confined(path) if path else "")
            self._listings[path] = dict.fromkeys(sorted(names))
        return self._listings[path]


class _Subfolder(Folder):
    def __init__(self, parent: Folder, path: str) -> None:
        super().__init__(f"{parent.name}/{path}")
        self.parent, self.path, self.findings = parent, path, parent.findings

    @property
    def lists_everything(self) -> bool:
        return self.parent.lists_everything

    def has(self, path: str) -> bool:
        return self.parent.has(f"{self.path}/{path}")

    def names(self, path: str = "") -> list[str]:
        return self._list(path)

    def _list(self, path: str) -> list[str]:
        return self.parent.names(f"{self.path}/{path}")

    def _above(self) -> Folder | None:
        above = self.path.rpartition("/")[0]
        return self.parent.sub(above) if above else self.parent

    def _open(self, path: str) -> Blob:
        return self.parent.open(f"{self.path}/{path}")


class MemoryFolder(Folder):
    """The side files of weights that no file holds."""

    def __init__(self, name: str, files: Mapping[str, Blob]) -> None:
        super().__init__(name)
        self.files = files

    @property
    def base_name(self) -> str:
        return "model"

    def _list(self, path: str) -> list[str]:
        return entries_under(list(self.files), path)

    def _open(self, path: str) -> Blob:
        return self.files[path]


def entries_under(paths: list[str], folder: str) -> list[str]:
    """Return one level of a flat list of paths, in the form of `Folder.names`."""
    prefix = f"{folder}/" if folder else ""
    inside = (path.removeprefix(prefix) for path in paths if path.startswith(prefix))
    return list({"".join(path.partition("/")[:2]) for path in inside if path})


@dataclass
class Source:
    """A folder, and the file in it when the user named one."""

    folder: Folder
    file: str | None = None
    # A server refuses a missing file and a folder without an index page alike. If nothing is found
    # in the folder, this is the true cause.
    refusal: RefoldError | None = None
    _parsed: dict[Callable[..., Any], Any] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return f"{self.folder.name}/{self.file}" if self.file else self.folder.name

    def named_file(self, flag: str) -> Blob:
        """Return the one file that a flag names."""
        if not self.file:
            raise self.refusal or RefoldError(f"{flag} {self.name}: is a folder. Name a file.")
        return self.folder.open(self.file)

    def once(self, parse: Callable[[Source], _Result]) -> _Result:
        """Return `parse(self)`, and remember it, so that detection and reading share their work."""
        if parse not in self._parsed:
            self._parsed[parse] = parse(self)
        return cast(_Result, self._parsed[parse])
