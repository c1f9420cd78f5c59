"""Ranges of several files, read as if they lay end to end."""

from bisect import bisect_right
from collections.abc import Sequence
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
        while len(out):
            number = bisect_right(self.starts, offset) - 1
            count = min(len(out), self.starts[number + 1] - offset)
            self.parts[number].read_into(offset - self.starts[number], out[:count])
            out, offset = out[count:], offset + count

    def gather(self, offsets: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        width = out.shape[1]
        first = np.searchsorted(self.starts, offsets, "right") - 1
        last = np.searchsorted(self.starts, offsets + width - 1, "right") - 1
        for number in np.unique(first).tolist():
            rows = np.flatnonzero((first == number) & (last == number))
            out[rows] = self.parts[number].gather(offsets[rows] - self.starts[number], width)
        for row in np.flatnonzero(first != last).tolist():
            self.read_into(int(offsets[row]), out[row].data)


def joined(parts: Sequence[Blob], name: str) -> Blob:
    """Return one blob with the bytes of all the parts."""
    return parts[0] if len(parts) == 1 else Blob.of(_JoinedFile(parts, name))
