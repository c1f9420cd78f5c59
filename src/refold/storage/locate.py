"""From what a user typed to a source."""

import os
import re
from pathlib import Path

from refold.errors import RefoldError
from refold.storage.folder import Source
from refold.storage.hub import HubFolder
from refold.storage.local import LocalFolder

Location = str | os.PathLike[str]

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate(location: Location, *, headers_only: bool = False) -> Source:
    """A local path wins over a hub name. `headers_only` says that no tensor will be read."""
    text = os.fspath(location)
    path = Path(text).expanduser()
    if text and path.is_dir():
        return Source(LocalFolder(path))
    if path.is_file():
        return Source(LocalFolder(path.parent), path.name)
    if isinstance(location, str) and _HUB_NAME.fullmatch(text):
        return Source(HubFolder(text))
    raise RefoldError(f"{text}: no such file or folder.")
