"""The renames that put a finished result in the place of an older one."""

import os
from pathlib import Path

from refold.storage.system import exchange, rename, sync
from refold.write.destination import AnyPath, final_paths, is_filled_in_place
from refold.write.marks import mark
from refold.write.plan import Plan
from refold.write.receipts import load_receipts, signature
from refold.write.replacing import KEPT_IN_PLACE

RESULT, SET_ASIDE = "new", "replaced"  # in a run's part of the work folder


def sign_files(plan: Plan, folder: Path, destination: Path) -> dict[str, str]:
    """Mark the finished files in `folder`, and return their signatures by their final paths."""
    if plan.in_folder:
        for file in plan.files:
            mark(folder, file.name)
    for inner in {parent for file in plan.files for parent in Path(file.name).parents}:
        sync(folder / inner)
    return {
        str(path): signature(folder / file.name) or ""
        for file, path in zip(plan.files, final_files(plan, destination), strict=True)
    }


def final_files(plan: Plan, destination: AnyPath) -> list[AnyPath]:
    """Return where each file of the plan will lie."""
    if plan.in_folder:
        return [destination / file.name for file in plan.files]
    return final_paths(plan, destination)


def publish(plan: Plan, folder: Path, destination: Path, old_paths: list[Path]) -> None:
    """Move the result out of `folder`. What it replaces is left in the work folder."""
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
        _replace_in_steps(arrivals, old_paths, folder.with_name(SET_ASIDE))
    sync(home)


def undo_renames(claim: Path) -> None:
    """Take back the files of a result that only partly arrived, and put the older one back.

    The job then resumes as if it had been killed before the first rename.
    """
    aside, home = claim / SET_ASIDE, claim.parents[1]
    if not aside.is_dir():
        return
    receipt = load_receipts(claim.parent).get(str(claim.parent))
    if not (receipt and receipt.is_whole(signature)):
        for path in receipt.arrived_files() if receipt else ():
            _take_back(path.relative_to(home), home, claim / RESULT)
        paths = list(aside.iterdir())
        # If any of its places is taken, the two must not open as one model.
        if not any(os.path.lexists(home / path.name) for path in paths):
            for path in paths:
                rename(path, home / path.name)
    _discard(aside)


def _take_back(name: Path, home: Path, folder: Path) -> None:
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    rename(home / name, folder / name)
    for inner in name.parents[:-1]:
        if not any((home / inner).iterdir()):
            (home / inner).rmdir()


def _discard(aside: Path) -> None:
    rename(aside, aside.with_name(f"discarded-{os.urandom(4).hex()}"))


def _replace_in_one_step(new: Path, path: Path, old_paths: list[Path]) -> bool:
    if not old_paths or (old_paths == [path] and new.is_file() and path.is_file()):
        rename(new, path)
        return True
    return old_paths == [path] and exchange(new, path)


def _replace_in_steps(
    arrivals: list[tuple[Path, Path]], old_paths: list[Path], aside: Path
) -> None:
    """Set all that is old aside, then bring in the new, so that the two never open as one.

    The first file arrives last, since a split model is opened by its first part.
    """
    aside.mkdir(exist_ok=True)
    moves = [*((path, aside / path.name) for path in old_paths), *reversed(arrivals)]
    begun = []
    try:
        for origin, target in moves:
            begun.append((origin, target))
            rename(origin, target)
    except BaseException:
        for origin, target in reversed(begun):
            if not os.path.lexists(origin):
                rename(target, origin)
        raise
    _discard(aside)
