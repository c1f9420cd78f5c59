"""The renames that put a finished result in the place of an older one."""

import os
from pathlib import Path

from refold.write.destination import final_paths, is_filled_in_place
from refold.write.disk import exchange, sync
from refold.write.marks import mark
from refold.write.plan import Plan
from refold.write.replacing import KEPT_IN_PLACE

_SET_ASIDE = "replaced"


def publish(plan: Plan, folder: Path, destination: Path, old_paths: list[Path]) -> None:
    """Move the result out of `folder`. What it replaces is left in the work folder."""
    if plan.in_folder:
        for file in plan.files:
            mark(folder, file.name)
    for inner in {parent for file in plan.files for parent in Path(file.name).parents}:
        sync(folder / inner)
    home = destination.parent
    if plan.in_folder and is_filled_in_place(destination):
        home = destination
        old_paths = [home / name for name in os.listdir(home) if name not in KEPT_IN_PLACE]
        names = dict.fromkeys(Path(file.name).parts[0] for file in plan.files)
        arrivals = [(folder / name, home / name) for name in names]
    else:
        built = [folder] if plan.in_folder else [folder / file.name for file in plan.files]
        arrivals = list(zip(built, final_paths(plan, destination), strict=True))
    if len(arrivals) > 1 or not _replace_in_one_step(*arrivals[0], old_paths):
        _replace_in_steps(arrivals, old_paths, folder.with_name(_SET_ASIDE))
    sync(home)


def restore_set_aside(work: Path) -> None:
    """Put back an older result that a killed run had set aside, unless its place is taken."""
    paths = list((work / _SET_ASIDE).glob("*"))
    if not any(os.path.lexists(work.parent / path.name) for path in paths):
        for path in paths:
            path.rename(work.parent / path.name)


def _replace_in_one_step(new: Path, path: Path, old_paths: list[Path]) -> bool:
    if not old_paths or (old_paths == [path] and new.is_file() and path.is_file()):
        new.replace(path)
        return True
    return old_paths == [path] and exchange(new, path)


def _replace_in_steps(
    arrivals: list[tuple[Path, Path]], old_paths: list[Path], aside: Path
) -> None:
    """All that is old leaves before anything new arrives, so that the two never open as one model.

    The first file arrives last, since a split model is opened by its first part.
    """
    aside.mkdir(exist_ok=True)
    moves = [*((path, aside / path.name) for path in old_paths), *reversed(arrivals)]
    begun = []
    try:
        for origin, target in moves:
            begun.append((origin, target))
            origin.replace(target)
    except BaseException:
        for origin, target in reversed(begun):
            if not os.path.lexists(origin):
                target.rename(origin)
        raise
    aside.rename(aside.with_name("discarded"))
