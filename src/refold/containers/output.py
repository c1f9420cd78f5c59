"""An output file before it exists: its size, and what goes at each offset."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from refold.lazy.codec import U8
from refold.lazy.leaves import Stored, stored_bytes
from refold.lazy.tensor import Tensor
from refold.storage.blob import Blob


@dataclass(frozen=True, slots=True)
class Segment:
    """A tensor of a scalar type, written row-major at `offset`."""

    offset: int
    tensor: Tensor
    crc: bool = False  # whether the file's `patch` needs its CRC-32

    @property
    def size(self) -> int:
        return stored_bytes(self.tensor.shape, self.tensor.codec)


Patch = Callable[[Path, Sequence[int]], Iterable[tuple[int, bytes]]]


@dataclass(frozen=True)
class OutputFile:
    """Bytes that no segment covers are zero.

    `patch` gives the (offset, bytes) that depend on written data, such as checksums. It runs when
    every segment of every file is written, with the output folder and each segment's CRC.
    """

    name: str
    size: int
    segments: Sequence[Segment]
    patch: Patch | None = None


def raw(offset: int, data: bytes | Blob) -> Segment:
    blob = Blob.holding(data) if isinstance(data, bytes) else data
    return Segment(offset, Stored(blob, (blob.size,), U8))


def plain_file(name: str, data: bytes | Blob) -> OutputFile:
    segment = raw(0, data)
    return OutputFile(name, segment.size, [segment])
