"""What may be said of a path or a URL in a file that is published."""

import re
from pathlib import PureWindowsPath

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_IN_HUB_CACHE = re.compile(
    r"(?:^|[\\/])models--([^\\/]+)--([^\\/]+)[\\/]snapshots[\\/][^\\/]+[\\/]?$"
)


def is_hub_name(identifier: str) -> bool:
    return _HUB_NAME.fullmatch(identifier) is not None


def public_form(location: str) -> str:
    """Return a URL without its password and query, a hub name whole, or a path's last part."""
    if "://" in location and not location.startswith("file://"):
        from refold.storage.remote import public_name

        return public_name(location)
    if cached := _IN_HUB_CACHE.search(location):
        return f"{cached[1]}/{cached[2]}"
    return location if is_hub_name(location) else PureWindowsPath(location).name


def last_name(location: str) -> str:
    """Return the last part of a URL, or of a path of any system."""
    return public_form(location).rpartition("/")[2]


def model_name(location: str) -> str:
    """Return a model's name on the hub where the text shows it, and otherwise its last part."""
    return last_name(location) if "://" in location else public_form(location)
