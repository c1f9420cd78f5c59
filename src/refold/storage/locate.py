"""From what a user typed to a source."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from refold.basics.errors import RefoldError
from refold.storage import system
from refold.storage.folder import Source
from refold.storage.local import LocalFolder, require_target

Location = str | os.PathLike[str]

_HUB_NAME = re.compile(
    r"(?P<repository>\w[\w.-]{0,95}/\w[\w.-]{0,95}(?<![.-]))"
    r"(?P<path>/[^@]*)?(?:@(?P<revision>.+))?",
    re.ASCII,
)


def locate(location: Location, *, headers_only: bool = False) -> Source:
    """Return the source that a path, URL or hub name means. A local path wins over a hub name.

    `headers_only` says that no tensor will be read, so that nothing need be downloaded.
    """
    text = os.fspath(location)
    path = local_path(location)
    if text and os.path.isdir(path):
        return Source(LocalFolder(path))
    if os.path.isfile(path):
        return Source(LocalFolder(path.parent), path.name)
    if "://" in text and not text.startswith("file://"):
        return _locate_url(text)
    require_target(path, text)
    name = _HUB_NAME.fullmatch(text) if isinstance(location, str) else None
    if name and not _is_mistyped_path(name):
        from refold.storage.hub import HubPlace, locate_on_hub

        place = HubPlace(name["repository"], name["path"] or "", name["revision"])
        return locate_on_hub(place, in_place=headers_only)
    raise RefoldError(f"{text}: no such file or folder.")


def local_path(location: Location) -> Path:
    text = os.fspath(location)
    if text.startswith("file://"):
        text = system.path_in_url(text.removeprefix("file://"))
    return Path(text if "\0" in text else os.path.expanduser(text))  # which would raise


def _is_mistyped_path(name: re.Match[str]) -> bool:
    """Return whether a name leads into a local folder, so that the hub should not hear of it."""
    repository = Path(name["repository"])
    has_extension = repository.suffix[1:].isalpha()
    return not name["revision"] and (
        repository.is_dir() or (has_extension and repository.parent.is_dir())
    )


def _locate_url(url: str) -> Source:
    from refold.storage.remote import public_name

    try:
        scheme = urlsplit(url).scheme
    except ValueError:
        raise RefoldError(f"{public_name(url)}: not a valid URL.") from None
    if scheme in ("hf", "http", "https"):
        from refold.storage.hub import hub_place, locate_on_hub

        if place := hub_place(url):
            return locate_on_hub(place, in_place=True)
    if scheme in ("http", "https"):
        from refold.storage.http import locate_on_server

        return locate_on_server(url)
    from refold.storage.buckets import locate_in_bucket

    return locate_in_bucket(url)
