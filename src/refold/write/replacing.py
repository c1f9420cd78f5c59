"""What a result replaces. `--force` removes an older checkpoint, and nothing else of a user's."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePath
from typing import Generic

from refold.basics.errors import RefoldError
from refold.containers.gguf.file import MMPROJ
from refold.containers.gguf.keys import FILE_TYPE
from refold.containers.gguf.reader import read_file
from refold.containers.output import OutputFile
from refold.storage.blob import Blob
from refold.storage.local import LocalFile
from refold.storage.locate import Location, local_path
from refold.tensors.computed import same_values
from refold.tensors.leaves import Stored
from refold.write.destination import WORK_SUFFIX, AnyPath, final_paths, require_movable
from refold.write.marks import is_marked
from refold.write.old_checkpoint import checkpoint_files
from refold.write.plan import Plan

KEPT_IN_PLACE = (WORK_SUFFIX, "lost+found")  # neither belongs to what a folder holds
LITTER = (".DS_Store", "__pycache__")
_MOST_NAMED = 4


class Store(ABC, Generic[AnyPath]):
    """What the rules need to know of the files on this machine, or in a bucket."""

    @abstractmethod
    def location(self, path: AnyPath) -> Location:
        """Return the path as a user would give it."""

    @abstractmethod
    def is_file(self, path: AnyPath) -> bool: ...

    @abstractmethod
    def is_folder(self, path: AnyPath) -> bool: ...

    def exists(self, path: AnyPath) -> bool:
        return self.is_file(path) or self.is_folder(path)

    @abstractmethod
    def siblings(self, path: AnyPath) -> list[str]:
        """Return the names in the folder of `path`: at least those that start with its stem."""

    @abstractmethod
    def leaves(self, folder: AnyPath) -> Iterator[str]:
        """Yield every file, link and empty folder, by its path within `folder`."""

    @abstractmethod
    def is_marked(self, folder: AnyPath, name: str) -> bool:
        """Return whether refold wrote this file under this name, and nothing has edited it."""

    @abstractmethod
    def open(self, path: AnyPath) -> Blob: ...

    @abstractmethod
    def sources_in(
        self, paths: Sequence[AnyPath], sources: Sequence[Location]
    ) -> dict[AnyPath, Location]:
        """Return a source for each of these existing paths that is one, or holds one."""

    @abstractmethod
    def require_removable(self, paths: list[AnyPath], plan: Plan) -> None: ...

    def left_to_remove(self) -> list[AnyPath]:
        """Return the old files that a killed run had been allowed to remove, and did not."""
        return []


class LocalStore(Store[Path]):
    def location(self, path: Path) -> Path:
        return path

    def is_file(self, path: Path) -> bool:
        return os.path.isfile(path)

    def is_folder(self, path: Path) -> bool:
        return os.path.isdir(path)

    def exists(self, path: Path) -> bool:
        return os.path.lexists(path)

    def siblings(self, path: Path) -> list[str]:
        return _entries(path.parent)

    def leaves(self, folder: Path, inner: str = "") -> Iterator[str]:
        for name in _entries(folder / inner):
            path = folder / inner / name
            if name in LITTER or (not inner and name in KEPT_IN_PLACE):
                continue
            if path.is_dir() and not path.is_symlink() and _entries(path):
                yield from self.leaves(folder, f"{inner}{name}/")
            else:
                yield inner + name

    def is_marked(self, folder: Path, name: str) -> bool:
        return is_marked(folder, name)

    def open(self, path: Path) -> Blob:
        return Blob.of(LocalFile(path))

    def sources_in(
        self, paths: Sequence[Path], sources: Sequence[Location]
    ) -> dict[Path, Location]:
        holders = {
            _identity(place): source
            for source in filter(
                os.path.exists, map(local_path, reversed(sources) if paths else ())
            )
            for place in (source, source.resolve(), *source.resolve().parents)
        }
        return {path: holders[_identity(path)] for path in paths if _identity(path) in holders}

    def require_removable(self, paths: list[Path], plan: Plan) -> None:
        require_movable(paths, plan)


def require_permission(
    store: Store[AnyPath], paths: Iterable[AnyPath], sources: Sequence[Location], force: bool
) -> None:
    """Refuse to replace a path if that takes away a source, or without `--force`."""
    existing = list(filter(store.exists, paths))
    held = store.sources_in(existing, sources)
    for path in existing:
        name = store.location(path)
        if path in held:
            raise RefoldError(f"{name}: is, or holds, the source {held[path]}. Choose another DST.")
        if not force:
            raise RefoldError(f"{name}: already exists. Give --force to replace it.")


@dataclass(frozen=True)
class Replacement(Generic[AnyPath]):
    plan: Plan
    store: Store[AnyPath]
    destination: AnyPath
    sources: Sequence[Location]
    force: bool

    def old_paths(self) -> list[AnyPath]:
        """Return what must go as the result arrives, or raise if any of it may not."""
        store = self.store
        overwritten = filter(store.exists, final_paths(self.plan, self.destination))
        namesakes = [] if self.plan.in_folder else self._namesakes()
        paths, approved = sorted({*overwritten, *namesakes}), store.left_to_remove()
        require_permission(store, [*paths, *approved], self.sources, self.force)
        for path in paths:
            if is_folder := store.is_folder(path):
                self._require_only_checkpoint(path, approved)
            # In a bucket, one name may be both a file's and a folder's.
            if (not is_folder or store.is_file(path)) and not self._is_checkpoint_file(path):
                raise RefoldError(
                    f"{store.location(path)}: is not a checkpoint, so --force leaves it alone. "
                    "Remove it yourself, or choose another DST."
                )
        store.require_removable(paths, self.plan)
        return sorted({*paths, *approved})

    def _namesakes(self) -> list[AnyPath]:
        """Return the files of older models, whole or split, that answer to DST's name."""
        destination = self.destination
        fold: Callable[[str], str] = os.path.normcase if isinstance(destination, Path) else str
        stem, suffix = (re.escape(fold(part)) for part in (destination.stem, destination.suffix))
        pattern = re.compile(rf"{stem}(-\d{{5}}-of-\d{{5}}(?i:{suffix})|{suffix}(\.index\.json)?)")
        names = self.store.siblings(destination)
        paths = [destination.with_name(name) for name in names if pattern.fullmatch(fold(name))]
        towers = destination.with_name(MMPROJ + destination.name)
        if paths and self._is_own_mmproj(towers):  # or the new model would get the old towers
            paths.append(towers)
        read = self.store.sources_in(paths, self.sources)
        return [path for path in paths if path not in read]

    def _is_checkpoint_file(self, path: AnyPath) -> bool:
        """Return whether it is one. A file that the job writes counts by name, even if damaged."""
        location = self.store.location(path)
        return self.store.is_file(path) and (
            not self.plan.in_folder or PurePath(location) in checkpoint_files(location).files
        )

    def _require_only_checkpoint(self, folder: AnyPath, approved: Collection[AnyPath]) -> None:
        strangers = list(islice(self._strangers(folder, set(approved)), _MOST_NAMED + 1))
        if strangers:
            more = " and more" * (len(strangers) > _MOST_NAMED)
            raise RefoldError(
                f"{self.store.location(folder)}: holds what is not a checkpoint's own "
                f"({', '.join(strangers[:_MOST_NAMED])}{more}), so --force leaves it alone. "
                "Move that away, or choose another DST."
            )

    def _strangers(self, folder: AnyPath, approved: set[AnyPath]) -> Iterator[str]:
        """Yield the entries that would be lost with the folder, and are not its checkpoint."""
        planned = {file.name: file for file in self.plan.files if self.plan.in_folder}
        location = self.store.location(folder)
        own: Collection[PurePath] | None = None
        for name in self.store.leaves(folder):
            if folder / name in approved or self.store.is_marked(folder, name):
                continue
            own = _own_files(location, planned) if own is None else own
            is_own = PurePath(location, name) in own
            if not is_own and not (name in planned and self._is_copy(planned[name], folder / name)):
                yield name

    def _is_own_mmproj(self, path: AnyPath) -> bool:
        """Return whether refold wrote it, as the second file of a model."""
        if not self.store.is_file(path):
            return False
        try:
            metadata = read_file(self.store.open(path)).metadata
        except RefoldError:
            return False
        return "refold.config" in metadata and FILE_TYPE not in metadata  # or it stands alone

    def _is_copy(self, file: OutputFile, path: AnyPath) -> bool:
        """Return whether the result has the same small file, such as a licence."""
        if len(file.segments) != 1 or not self.store.is_file(path):
            return False
        new, old = file.segments[0].tensor, self.store.open(path)
        return (
            old.size == file.size
            and isinstance(new, Stored)
            and same_values(new, Stored(old, new.shape, new.codec))
        )


def _own_files(folder: Location, planned: dict[str, OutputFile]) -> Collection[PurePath]:
    """Return the old checkpoint's files. If it is damaged, only those that the new one has too."""
    old = checkpoint_files(folder)
    largest = max(planned, key=lambda name: planned[name].size, default="")
    if old.files or PurePath(folder, largest) not in old.tried:
        return old.files
    return old.tried & {PurePath(folder, name) for name in planned}


def _entries(folder: Path) -> list[str]:
    return sorted(os.listdir(folder)) if folder.is_dir() else []


def _identity(path: Path) -> tuple[int, int]:
    """Return device and inode. Names would not do, since some filesystems ignore letter case."""
    status = path.lstat()
    return status.st_dev, status.st_ino
