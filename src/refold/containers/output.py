"""An output file before it exists: its size, and what goes at each offset."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from refold.storage.blob import Blob
from refold.storage.folder import Folder
from refold.tensors.codec import U8
from refold.tensors.leaves import Stored, stored_bytes
from refold.tensors.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Segment:
    """A tensor of a scalar type, written row-major at `offset`."""

    offset: int
    tensor: Tensor
    crc: bool = False  # whether the file's `patch` needs its CRC-32

    @property
    def size(self) -> int:
        return stored_bytes(self.tensor.shape, self.tensor.codec)


Patch = Callable[[Folder, Sequence[int]], Iterable[tuple[int, bytes]]]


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


def nest_files(name: str, size: int, files: Sequence[tuple[int, OutputFile]]) -> OutputFile:
    """Return one file that holds each of `files` from its offset."""
    segments = [
        replace(segment, offset=start + segment.offset)
        for start, file in files
        for segment in file.segments
    ]

    def patch(folder: Folder, crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        first = 0
        for start, file in files:
            own, first = crcs[first : first + len(file.segments)], first + len(file.segments)
            for offset, data in file.patch(folder, own) if file.patch else ():
                yield start + offset, data

    return OutputFile(name, size, segments, patch)
