"""Where a result goes, and whether it can be put there."""

import hashlib
import os
import re
import shutil
from pathlib import Path, PurePath
from typing import TypeVar

from refold.basics.errors import RefoldError
from refold.basics.sizes import format_size
from refold.storage import system
from refold.storage.locate import Location, local_path
from refold.write.plan import Plan

AnyPath = TypeVar("AnyPath", bound=PurePath)  # a path on this machine, or a key in a bucket

WORK_SUFFIX = ".refold-partial"
_LONGEST_NAME_KEPT = 120  # bytes; some filesystems end at 143
_MOUNTS = Path("/proc/self/mountinfo")


def resolve(destination: Location) -> Path:
    """Return DST with links followed, so that the work happens on the disk that will hold it."""
    text = os.fspath(destination)
    if "://" in text.removeprefix("file://") or not text or "\0" in text:
        raise RefoldError("DST must be a path on this machine. `refold convert` also takes s3://.")
    typed = local_path(destination)
    for name in typed.parts[bool(typed.anchor) :]:  # before a device's name is resolved
        if name != os.pardir and not system.is_plain_name(name):
            raise RefoldError(f"{typed}: this system does not allow the name {name}.")
    path = system.with_room_below(Path(os.path.realpath(typed)))
    existing = _nearest_existing(path)
    if existing != path and not existing.is_dir():
        raise RefoldError(f"{path}: cannot be written, since {existing} is not a folder.")
    for name in path.relative_to(existing).parts:
        if limit := system.exceeded_name_limit(existing, name):
            raise RefoldError(f"{path}: a name here may have at most {limit}. Shorten it.")
    return path


def typed_name(destination: Location, resolved: Path) -> str:
    """Return the last part of DST, which chooses the layout wherever a link leads."""
    typed = local_path(destination)
    return typed.name if typed.is_symlink() else resolved.name


def require_fitting_link(destination: Location, resolved: Path, plan: Plan) -> None:
    """Refuse a DST that is a link, if the result cannot take the place of what it leads to."""
    typed = local_path(destination)
    if not typed.is_symlink():
        return
    if resolved.is_file() if plan.in_folder else resolved.is_dir():
        kinds = ("file", "a folder") if plan.in_folder else ("folder", "a file")
    elif not plan.in_folder and len(plan.files) > 1 and typed.name != resolved.name:
        kinds = ("file of another name", "several files")
    else:
        return
    raise RefoldError(
        f"{typed}: is a link to a {kinds[0]}, and the result is {kinds[1]}. "
        "Remove the link, or choose another DST."
    )


def final_paths(plan: Plan, destination: AnyPath) -> list[AnyPath]:
    """Return the folder or the files that the result is."""
    if plan.in_folder or len(plan.files) == 1:
        return [destination]
    return [destination.with_name(file.name) for file in plan.files]


def is_filled_in_place(destination: Path) -> bool:
    """Return whether DST is a folder that must stay, so that only its entries are replaced.

    A shell would not follow its working folder to the new one.
    """
    return os.path.isdir(destination) and (
        not _can_rename(destination) or os.path.samefile(destination, os.curdir)
    )


def work_folder(destination: Path) -> Path:
    if is_filled_in_place(destination):
        return destination / WORK_SUFFIX
    name = os.fsencode(destination.name)
    if len(name) > _LONGEST_NAME_KEPT:
        return destination.with_name(f".{hashlib.sha256(name).hexdigest()[:16]}{WORK_SUFFIX}")
    return destination.with_name(f".{destination.name}{WORK_SUFFIX}")


def require_movable(paths: list[Path], plan: Plan) -> None:
    """Refuse now what could not be replaced once the work is done."""
    for path in paths:
        if path.is_dir() and not os.access(path, os.W_OK):
            raise RefoldError(f"{path}: is read-only. Choose another DST.")
        if not (plan.in_folder if is_filled_in_place(path) else _can_rename(path)):
            raise RefoldError(
                f"{path}: cannot be replaced, since it is a mount point, the working folder, or "
                "not yours to rename. Choose another DST."
            )


def lack_of_space(size: int, *works: Path) -> str | None:
    """Say so if `size` does not fit. What a stopped run left in `works` counts as free."""
    existing = _nearest_existing(works[0].parent)
    left = (file for work in works for file in work.rglob("*") if file.is_file())
    held = sum(system.space_taken(file.stat()) for file in left)
    free = shutil.disk_usage(existing).free + held
    if size <= free:
        return None
    return f"The output needs {format_size(size)}, and {existing} has {format_size(free)} free."


def _nearest_existing(path: Path) -> Path:
    for place in (path, *path.parents):
        if os.path.exists(place):
            return place
    raise RefoldError(f"{path}: cannot be written, since there is no {path.anchor}")


def _can_rename(path: Path) -> bool:
    return system.may_rename(path) and not _is_mount_point(path)


def _is_mount_point(path: Path) -> bool:
    """Return whether it is one. Linux also lists the bind mounts that `ismount` misses."""
    escaped = re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % found[0][0], bytes(path))
    lines = _MOUNTS.read_bytes().splitlines() if _MOUNTS.exists() else []
    listed = any(line.split(b" ")[4] == escaped for line in lines)
    return listed or (path.is_dir() and os.path.ismount(path))
