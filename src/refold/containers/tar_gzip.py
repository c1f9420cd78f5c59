"""Positioned reads of a gzip stream, with nothing unpacked to disk."""

import zlib
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from refold.basics.errors import RefoldError
from refold.storage.blob import Blob, File

MAGIC = b"\x1f\x8b\x08"
EXPANSION = 50  # weights shrink by less than half, and zeros by a thousand times
FREE_BYTES = 64 * 2**20  # this much may expand at any ratio
_GZIP_WINDOW = 31
_INPUT, _OUTPUT = 2**15, 2**17
_MOST_MARKS = 512  # each holds zlib's window and some input


class _Mark(NamedTuple):
    """A place from which inflating can go on."""

    position: int
    consumed: int
    inflater: Any


class Gunzipped(File):
    """One pass finds the size, checks the CRC and leaves marks. A read starts at the nearest."""

    def __init__(self, packed: Blob) -> None:
        self.name, self._packed, self.size = packed.name, packed, 0
        self._marks, spacing = [_start()], _OUTPUT
        for data, mark in _inflate(packed, _start()):
            self.size += len(data)
            if self.size > FREE_BYTES + EXPANSION * mark.consumed:
                raise RefoldError(
                    f"{self.name}: unpacks to over {EXPANSION} times its size, which weights "
                    "never do. If you trust it, unpack it with `tar xf` and name the folder."
                )
            if self.size - self._marks[-1].position >= spacing and not mark.inflater.eof:
                self._marks.append(mark._replace(inflater=mark.inflater.copy()))
                if len(self._marks) > _MOST_MARKS:
                    self._marks, spacing = self._marks[::2], 2 * spacing

    def read_into(self, offset: int, out: memoryview) -> None:
        self.gather(np.array([offset]), np.frombuffer(out, np.uint8).reshape(1, -1))

    def gather(self, offsets: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        """Read all rows in one pass."""
        order = np.argsort(offsets)
        starts, width = offsets[order].tolist(), out.shape[1]
        nearest = self._marks[bisect_right(self._marks, starts[0], key=lambda m: m.position) - 1]
        for data, mark in _inflate(self._packed, nearest):
            low, high = mark.position - len(data), mark.position
            for i in range(bisect_right(starts, low - width), bisect_right(starts, high - 1)):
                begin, end = max(starts[i], low), min(starts[i] + width, high)
                piece = np.frombuffer(data, np.uint8, end - begin, begin - low)
                out[order[i], begin - starts[i] : end - starts[i]] = piece
            if high >= starts[-1] + width:
                return


def unpacked_head(packed: Blob, size: int) -> bytes:
    """Return the first bytes, or none if this is not gzip."""
    try:
        return zlib.decompressobj(_GZIP_WINDOW).decompress(packed.head(_INPUT), size)
    except zlib.error:
        return b""


def _start() -> _Mark:
    return _Mark(0, 0, zlib.decompressobj(_GZIP_WINDOW))


def _inflate(packed: Blob, start: _Mark) -> Iterator[tuple[bytes, _Mark]]:
    """Yield each piece of output, with the place after it."""
    position, consumed, inflater = start.position, start.consumed, start.inflater.copy()
    while True:
        given = packed.read(consumed, min(_INPUT, packed.size - consumed))
        try:
            data = inflater.decompress(given, _OUTPUT)
        except zlib.error as error:
            raise _damage_error(packed) from error
        if not (given or data or inflater.eof):
            raise _damage_error(packed)
        position += len(data)
        left = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        consumed += len(given) - len(left)
        yield data, _Mark(position, consumed, inflater)
        if inflater.eof:  # parallel compressors write several streams in a row
            if packed.read(consumed, min(len(MAGIC), packed.size - consumed)) != MAGIC:
                return
            inflater = _start().inflater


def _damage_error(packed: Blob) -> RefoldError:
    return RefoldError(f"{packed.name}: truncated or damaged gzip. Download or copy it again.")
