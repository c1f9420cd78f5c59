"""Output appears whole or not at all: it is built beside DST, then renamed into place."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from refold.conversion.executor import sync
from refold.conversion.plan import Plan
from refold.errors import RefoldError
from refold.sizes import format_size


def final_paths(plan: Plan, destination: Path) -> list[Path]:
    if plan.in_folder:
        return [destination]
    return [destination.with_name(file.name) for file in plan.files]


def check_destination(paths: list[Path], sources: list[Path], force: bool) -> None:
    for path in paths:
        for source in sources:
            if source.resolve().is_relative_to(path.resolve()):
                raise RefoldError(f"{path}: is, or holds, the source {source}. Choose another DST.")
        if os.path.lexists(path) and not force:
            raise RefoldError(f"{path}: already exists. Give --force to replace it.")


def lack_of_space(plan: Plan, destination: Path) -> str | None:
    existing = next(folder for folder in destination.absolute().parents if folder.exists())
    free = shutil.disk_usage(existing).free
    if plan.size <= free:
        return None
    return (
        f"The output needs {format_size(plan.size)}, and {existing} has {format_size(free)} free."
    )


@contextmanager
def staged(plan: Plan, destination: Path) -> Iterator[Path]:
    """A folder to write the plan's files in. They take their place if the block ends well."""
    work = destination.with_name(f".{destination.name}.refold-partial")
    shutil.rmtree(work, ignore_errors=True)
    folder = work / "new"
    folder.mkdir(parents=True)
    try:
        yield folder
        sync(folder)
        built = [folder] if plan.in_folder else [folder / file.name for file in plan.files]
        for number, (new, path) in enumerate(
            zip(built, final_paths(plan, destination), strict=True)
        ):
            if os.path.lexists(path) and (path.is_dir() or new.is_dir()):
                path.rename(work / f"old-{number}")
            new.replace(path)
        sync(destination.parent)
    finally:
        shutil.rmtree(work, ignore_errors=True)
