"""From what a user typed to a source."""

import os
import re
from pathlib import Path

from refold.errors import RefoldError
from refold.storage.folder import Source
from refold.storage.local import LocalFolder

Location = str | os.PathLike[str]

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}(?<![.-])", re.ASCII)
# One shard stands for its set, and these have the rest of theirs in neighbouring folders.
_RANK_FILE = re.compile(r"/[mt]p_rank_\w+/(model_optim_rng\.pt|model_weights\.ckpt)$")
_FILE_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".nemo", ".json", ".yaml")


def locate(location: Location, *, headers_only: bool = False) -> Source:
    """A local path wins over a hub name. `headers_only` says that no tensor will be read."""
    text = os.fspath(location)
    path = local_path(location)
    if text and os.path.isdir(path):
        return Source(LocalFolder(path))
    if os.path.isfile(path):
        if _RANK_FILE.search(path.absolute().as_posix()):
            return Source(LocalFolder(path.absolute().parents[1]))
        return Source(LocalFolder(path.parent), path.name)
    if "://" in text and not text.startswith("file://"):
        from refold.storage.remote import locate_url

        return locate_url(text)
    if (
        isinstance(location, str)
        and _HUB_NAME.fullmatch(text)
        and not text.endswith(_FILE_SUFFIXES)
    ):
        from refold.storage.hub import hub_folder

        return Source(hub_folder(text, headers_only))
    raise RefoldError(f"{text}: no such file or folder.")


def local_path(location: Location) -> Path:
    return Path(os.path.expanduser(os.fspath(location).removeprefix("file://")))
