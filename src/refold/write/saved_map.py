"""`--save-precision`: the choice of `--fit`, written as a precision map."""

import os
from typing import Any

from refold.basics.errors import RefoldError
from refold.model.options import Options
from refold.storage.locate import Location, local_path

_HEADING = "# A precision map, chosen by refold convert --fit.\n"


def require_place_for_map(
    location: Location, destination: Location, options: Options, force: bool
) -> None:
    """Refuse before any work. `--force` replaces a map that was saved so, and no other file."""
    path, where = local_path(location), f"--save-precision {os.fspath(location)}"
    if options.fit[1:]:
        raise RefoldError("--save-precision saves one choice. Give --fit one size.")
    if not options.fit:
        raise RefoldError("--save-precision saves the choice of --fit, and there is no --fit.")
    if os.path.realpath(path) == os.path.realpath(local_path(destination)):
        raise RefoldError(f"{where}: is DST. Choose another name.")
    if not os.access(path.parent, os.W_OK):
        raise RefoldError(f"{where}: {path.parent} is not a folder that can be written.")
    if not os.path.lexists(path):
        return
    if not force:
        raise RefoldError(f"{where}: already exists. Give --force to replace it.")
    if os.path.isfile(path) and os.access(path, os.R_OK):
        with path.open("rb") as file:
            if file.read(len(_HEADING)) == _HEADING.encode():
                return
    raise RefoldError(f"{where}: is not a map that --fit saved, so --force leaves it alone.")


def save_map(document: dict[str, Any], location: Location) -> None:
    import yaml

    text = _HEADING + yaml.safe_dump(document, sort_keys=False)
    try:
        local_path(location).write_bytes(text.encode())
    except OSError as error:
        raise RefoldError(
            f"{os.fspath(location)}: cannot be written ({error.strerror})."
        ) from error
