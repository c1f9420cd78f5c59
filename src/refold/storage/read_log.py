"""A checksum of every read of a local source, by which a later look tells whether it changed."""

from __future__ import annotations

import os
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

# The file's key, the checksum, the first offset, the bytes in a row, and the size of the steps
# from one row's offset to the next, which follow compressed.
_RECORD = struct.Struct("<2Q3q")


class Read(NamedTuple):
    """`width` bytes from each of `offsets`."""

    file_key: int
    checksum: int
    offsets: NDArray[np.int64]
    width: int

    @property
    def size(self) -> int:
        return len(self.offsets) * self.width


class ReadLog:
    """Records that wait to be saved. Any thread may add to them."""

    def __init__(self) -> None:
        self._records, self._lock, self._paused = bytearray(), threading.Lock(), False

    def add(self, path: str, offset: int, data: memoryview) -> None:
        if not self._paused:
            self.extend(_RECORD.pack(file_key(path), xxh3_64_intdigest(data), offset, len(data), 0))

    def add_rows(self, path: str, offsets: NDArray[np.int64], rows: NDArray[np.uint8]) -> None:
        if not self._paused:
            steps = zlib.compress(np.diff(offsets).astype("<i8").tobytes(), 1)
            place = (int(offsets[0]), rows.shape[1], len(steps))
            self.extend(_RECORD.pack(file_key(path), xxh3_64_intdigest(rows.data), *place) + steps)

    def extend(self, records: bytes) -> None:
        with self._lock:
            self._records += records

    def drain(self) -> bytes:
        """Return the records so far, and forget them."""
        with self._lock:
            records, self._records = bytes(self._records), bytearray()
        return records

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the reads of this block, on which no output rests."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a worker on another machine starts its own


def file_key(path: str) -> int:
    return xxh3_64_intdigest(os.fsencode(path))


def parse_reads(records: bytes) -> Iterator[Read]:
    stream = BytesIO(records)
    while head := stream.read(_RECORD.size):
        key, checksum, first, width, size = _RECORD.unpack(head)
        steps = np.frombuffer(zlib.decompress(stream.read(size)) if size else b"", "<i8")
        yield Read(key, checksum, np.cumsum(np.concatenate([[first], steps])), width)
