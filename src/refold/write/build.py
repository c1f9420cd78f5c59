"""Which build of refold this is. Two builds of one version may write different bytes."""

import hashlib
import os
import sys
from collections.abc import Iterator
from functools import cache
from importlib import metadata, resources
from importlib.resources.abc import Traversable

PACKAGE = resources.files("refold")
_LIBRARIES = ("gguf", "llvmlite", "ml_dtypes", "numpy")  # those that work out values


@cache
def build_digest() -> str:
    """Return a digest of refold's code, and of the versions of the libraries that it rests on."""
    digest = hashlib.sha256(repr([*map(_library_version, _LIBRARIES)]).encode())
    for module in _modules(PACKAGE):
        digest.update(hashlib.sha256(module.read_bytes()).digest())
    if getattr(sys, "frozen", False):  # a bundler has packed the modules into the program
        program = os.stat(sys.executable)
        digest.update(f"{program.st_size} {program.st_mtime_ns}".encode())
    return digest.hexdigest()


def _library_version(name: str) -> str | None:
    """Return None in a bundle that left out the library's metadata."""
    return next((found.version for found in metadata.distributions(name=name)), None)


def _modules(folder: Traversable) -> Iterator[Traversable]:
    """Yield the source files, or the bytecode that a build ships in their place."""
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name) if folder.is_dir() else ():
        if entry.name.endswith((".py", ".pyc")):
            yield entry
        elif entry.name != "__pycache__":
            yield from _modules(entry)
