"""The folder in the user's home that holds what refold can make again."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128_digest, xxh3_128_hexdigest

_CHECKSUM_BYTES = 16


def cache_folder() -> Path:
    """Raise RuntimeError if the user has no home."""
    return Path.home() / ".cache" / "refold"


def cached_bytes(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """Return what `make` gave for this key before, or else call it and keep the result.

    A file that is damaged or half written is made again, and one that cannot be kept is no error.
    """
    name = xxh3_128_hexdigest(key.encode())

    def checksum(data: bytes) -> bytes:
        return xxh3_128_digest(name.encode() + data)

    with suppress(OSError, RuntimeError):
        stored = (cache_folder() / kind / name).read_bytes()
        if stored[:_CHECKSUM_BYTES] == checksum(data := stored[_CHECKSUM_BYTES:]):
            return data
    data = make()
    with suppress(OSError, RuntimeError):
        os.makedirs(cache_folder() / kind, 0o700, exist_ok=True)
        (cache_folder() / kind / name).write_bytes(checksum(data) + data)
    return data
