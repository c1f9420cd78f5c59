"""Ranges of several files, read as if they lay end to end."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from refold.storage.blob import Blob, File


class _JoinedFile(File):
    def __init__(self, parts: Sequence[Blob], name: str) -> None:
        self.parts, self.name = parts, name
        self.starts = [0, *accumulate(part.size for part in parts)]
        self.size = self.starts[-1]

    def read_into(self, offset: int, out: memoryview) -> None:
        for part, start, count in self._runs(offset, len(out)):
            part.read_into(start, out[:count])
            out = out[count:]

    def copy_to(self, offset: int, size: int, target: int, target_offset: int) -> bool:
        for part, start, count in self._runs(offset, size):
            if not part.file.copy_to(part.start + start, count, target, target_offset):
                return False
            target_offset += count
        return True

    def _runs(self, offset: int, size: int) -> Iterator[tuple[Blob, int, int]]:
        """Yield each part that holds some of this range, with the start and length in it."""
        while size:
            number = bisect_right(self.starts, offset) - 1
            count = min(size, self.starts[number + 1] - offset)
            yield self.parts[number], offset - self.starts[number], count
            offset, size = offset + count, size - count

    def gather(self, offsets: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        width = out.shape[1]
        first = np.searchsorted(self.starts, offsets, "right") - 1
        last = np.searchsorted(self.starts, offsets + width - 1, "right") - 1
        for number in np.unique(first).tolist():
            rows = np.flatnonzero((first == number) & (last == number))
            out[rows] = self.parts[number].gather(offsets[rows] - self.starts[number], width)
        for row in np.flatnonzero(first != last).tolist():
            self.read_into(int(offsets[row]), out[row].data)


def join_blobs(parts: Sequence[Blob], name: str) -> Blob:
    """Return one blob with the bytes of all the parts."""
    return parts[0] if len(parts) == 1 else Blob.of(_JoinedFile(parts, name))
