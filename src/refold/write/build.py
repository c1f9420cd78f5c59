"""Which build of refold this is. Two builds of one version may write different bytes."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("gguf", "ml_dtypes", "numba", "numpy")  # those that work out values


@cache
def build_digest() -> str:
    """Return a digest of refold's source, and of the versions of the libraries that it rests on."""
    digest = hashlib.sha256(repr([*map(version, _LIBRARIES)]).encode())
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
