"""What may be written where. `--force` replaces a checkpoint, and nothing else that a user has."""

import os
import shutil
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from refold.errors import RefoldError
from refold.side_files import SETTINGS_SUFFIXES
from refold.sizes import format_size
from refold.storage.locate import Location, local_path

# A folder is a checkpoint if it has one of these, and no subfolder but those that checkpoints have.
_WEIGHTS = (
    *("model*.safetensors", "pytorch_model*.bin", "adapter_model.*", "consolidated*", "llama2.pt"),
    *("*.safetensors.index.json", "params_shard_*.bin", "codebook*.json", "*.distcp"),
    *("latest_checkpointed_iteration.txt", "model_config.yaml"),
)
_SUBFOLDERS = (
    *("original", "metal", "onnx", ".cache", "__pycache__"),
    *("release", "iter_*", "mp_rank_*", "tp_rank_*", "model_weights"),
)


def resolve(destination: Location) -> Path:
    """Links are followed, so that the work happens on the disk that will hold the result."""
    if "://" in os.fspath(destination).removeprefix("file://") or not os.fspath(destination):
        raise RefoldError("DST must be a path on this machine.")
    return Path(os.path.realpath(local_path(destination)))


def check_replaceable(paths: Iterable[Path], sources: Sequence[Location], force: bool) -> None:
    for path in filter(os.path.lexists, paths):
        for source in filter(os.path.exists, map(local_path, sources)):
            if source.resolve().is_relative_to(path):
                raise RefoldError(f"{path}: is, or holds, the source {source}. Choose another DST.")
        if not force:
            raise RefoldError(f"{path}: already exists. Give --force to replace it.")
        if not path.is_file() and not _is_checkpoint(path):
            raise RefoldError(
                f"{path}: is not a checkpoint, or holds more than one, so --force leaves it alone. "
                "Remove it yourself, or choose another DST."
            )


def _is_checkpoint(folder: Path) -> bool:
    def named(entry: Path, globs: Iterable[str]) -> bool:
        return any(fnmatchcase(entry.name, glob) for glob in globs)

    def belongs(inner: Path) -> bool:
        settings = (entry.name.endswith(SETTINGS_SUFFIXES) for entry in inner.iterdir())
        return named(inner, _SUBFOLDERS) or all(settings)

    if not folder.is_dir():
        return False
    entries = list(folder.iterdir())
    return not entries or (
        any(named(entry, _WEIGHTS) for entry in entries)
        and all(belongs(entry) for entry in entries if entry.is_dir())
    )


def lack_of_space(size: int, work: Path) -> str | None:
    """What an interrupted run left in `work` is either kept or freed, so it counts as free."""
    existing = next(folder for folder in work.parents if folder.exists())
    held = sum(file.stat().st_blocks * 512 for file in work.rglob("*") if file.is_file())
    free = shutil.disk_usage(existing).free + held
    if size <= free:
        return None
    return f"The output needs {format_size(size)}, and {existing} has {format_size(free)} free."
