"""What a result replaces. `--force` removes an older checkpoint, and nothing else of a user's."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from refold.basics.errors import RefoldError
from refold.containers.gguf.file import MMPROJ
from refold.containers.gguf.reader import read_file
from refold.containers.output import OutputFile
from refold.storage.blob import Blob
from refold.storage.local import LocalFile
from refold.storage.locate import Location, local_path
from refold.tensors.computed import same_values
from refold.tensors.leaves import Stored
from refold.write.destination import WORK_SUFFIX, final_paths, require_movable
from refold.write.marks import is_marked
from refold.write.old_checkpoint import checkpoint_files
from refold.write.plan import Plan

KEPT_IN_PLACE = (WORK_SUFFIX, "lost+found")  # neither belongs to what a folder holds
_LITTER = (".DS_Store", "__pycache__")
_MOST_NAMED = 4


def require_permission(paths: Iterable[Path], sources: Sequence[Location], force: bool) -> None:
    """Refuse to replace a path if that takes away a source, or without `--force`."""
    existing = list(filter(os.path.lexists, paths))
    holders = _holders(sources) if existing else {}
    for path in existing:
        if source := holders.get(_identity(path)):
            raise RefoldError(f"{path}: is, or holds, the source {source}. Choose another DST.")
        if not force:
            raise RefoldError(f"{path}: already exists. Give --force to replace it.")


@dataclass(frozen=True)
class Replacement:
    plan: Plan
    destination: Path
    sources: Sequence[Location]
    force: bool

    def old_paths(self) -> list[Path]:
        """Return what must go as the result arrives, or raise if any of it may not."""
        overwritten = list(filter(os.path.lexists, final_paths(self.plan, self.destination)))
        namesakes = [] if self.plan.in_folder else self._namesakes()
        paths = sorted({*overwritten, *namesakes})
        require_permission(paths, self.sources, self.force)
        for path in paths:
            if path.is_dir():
                self._require_only_checkpoint(path)
            elif not self._is_checkpoint_file(path):
                raise RefoldError(
                    f"{path}: is not a checkpoint, so --force leaves it alone. "
                    "Remove it yourself, or choose another DST."
                )
        require_movable(paths, self.plan)
        return paths

    def _namesakes(self) -> list[Path]:
        """The files of older models, whole or split, that answer to DST's name and are not read."""
        name = Path(os.path.normcase(self.destination.name))
        stem, suffix = re.escape(name.stem), re.escape(name.suffix)
        pattern = re.compile(rf"{stem}(-\d{{5}}-of-\d{{5}}(?i:{suffix})|{suffix}(\.index\.json)?)")
        folder = self.destination.parent
        paths = [folder / x for x in _entries(folder) if pattern.fullmatch(os.path.normcase(x))]
        towers = folder / (MMPROJ + self.destination.name)
        if paths and _is_own_mmproj(towers):  # or the new model would be read with the old towers
            paths.append(towers)
        read = _holders(self.sources) if paths else {}
        return [path for path in paths if _identity(path) not in read]

    def _is_checkpoint_file(self, path: Path) -> bool:
        """The name of a file that the job writes says what it is, even if it is damaged."""
        return path.is_file() and (not self.plan.in_folder or path in checkpoint_files(path).files)

    def _require_only_checkpoint(self, folder: Path) -> None:
        strangers = list(islice(self._strangers(folder), _MOST_NAMED + 1))
        if strangers:
            named = ", ".join(strangers[:_MOST_NAMED]) + " and more" * (
                len(strangers) > _MOST_NAMED
            )
            raise RefoldError(
                f"{folder}: holds what is not a checkpoint's own ({named}), so --force leaves it "
                "alone. Move that away, or choose another DST."
            )

    def _strangers(self, folder: Path) -> Iterator[str]:
        """The entries that would be lost with the folder, though they are not its checkpoint."""
        planned = {file.name: file for file in self.plan.files if self.plan.in_folder}
        own: Collection[Path] | None = None
        for name in _leaves(folder):
            if is_marked(folder, name):
                continue
            own = _own_files(folder, planned) if own is None else own
            path = folder / name
            if path not in own and not (name in planned and _is_copy(planned[name], path)):
                yield name


def _is_own_mmproj(path: Path) -> bool:
    """Whether refold wrote it, as the second file of a model."""
    try:
        return (
            os.path.isfile(path) and "refold.config" in read_file(Blob.of(LocalFile(path))).metadata
        )
    except RefoldError:
        return False


def _own_files(folder: Path, planned: dict[str, OutputFile]) -> Collection[Path]:
    """A checkpoint too damaged to open counts only where the new one has the same file names."""
    old = checkpoint_files(folder)
    largest = max(planned, key=lambda name: planned[name].size, default="")
    if old.files or folder / largest not in old.tried:
        return old.files
    return old.tried & {folder / name for name in planned}


def _is_copy(file: OutputFile, path: Path) -> bool:
    """Whether the result has the same small file, such as a licence, so that nothing is lost."""
    if len(file.segments) != 1 or not path.is_file() or path.stat().st_size != file.size:
        return False
    new = file.segments[0].tensor
    return isinstance(new, Stored) and same_values(
        new, Stored(Blob.of(LocalFile(path)), new.shape, new.codec)
    )


def _leaves(folder: Path, inner: str = "") -> Iterator[str]:
    """Every file, link and empty folder, by its path within `folder`."""
    for name in _entries(folder / inner):
        path = folder / inner / name
        if name in _LITTER or (not inner and name in KEPT_IN_PLACE):
            continue
        if path.is_dir() and not path.is_symlink() and _entries(path):
            yield from _leaves(folder, f"{inner}{name}/")
        else:
            yield inner + name


def _entries(folder: Path) -> list[str]:
    return sorted(os.listdir(folder)) if folder.is_dir() else []


def _holders(sources: Sequence[Location]) -> dict[tuple[int, int], Path]:
    """Each local source, by the identity of itself and of every folder above it."""
    return {
        _identity(place): source
        for source in filter(os.path.exists, map(local_path, reversed(sources)))
        for place in (source, source.resolve(), *source.resolve().parents)
    }


def _identity(path: Path) -> tuple[int, int]:
    """Names would not do, since some filesystems ignore letter case."""
    status = path.lstat()
    return status.st_dev, status.st_ino
