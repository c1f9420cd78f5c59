"""Where a field's bits lie in a block, and the moves that fetch them or put them back.

Places are a matrix of bit numbers, with one row for each element and its lowest bit first.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np

from refold.tensors.index import Array

_WORD = 8  # bytes that one move loads and stores


def space_places(byte: int, width: int, *steps: tuple[int, int], bit: int = 0) -> Array:
    """Return places of `width`-bit elements. Steps are (count, distance), outermost first."""
    starts = np.array([8 * byte + bit])
    for count, distance in steps:
        starts = (starts[:, None] + distance * np.arange(count)).ravel()
    return np.asarray(starts[:, None] + np.arange(width))


def run(byte: int, count: int, width: int, *, lanes: int = 1) -> Array:
    """Return places that fill the low bits of `lanes` bytes, then their next bits, and move on."""
    levels = 8 // width
    return space_places(
        byte, width, (count // (levels * lanes), 8 * lanes), (levels, width), (lanes, 8)
    )


def low_high(low: Array, high: Array) -> Array:
    """Return the places of elements whose low and high bits lie apart."""
    return np.hstack([low, high])


class Mover:
    """Copies a field between blocks and an array of unsigned integers, 64 bits at a time."""

    def __init__(self, places: Array, block_bytes: int) -> None:
        self.places, self.block_bytes = places, block_bytes
        self.dtype = np.dtype(np.uint8 if places.shape[1] <= 8 else np.uint16)
        self.row_bytes = max(len(places) * self.dtype.itemsize, _WORD)

    def fetch(self, blocks: Array) -> Array:
        from refold.tensors.codecs.ggml.field_kernels import move_bits

        assert blocks.shape[1] == self.block_bytes  # the kernel checks no bounds
        rows = np.zeros((len(blocks), self.row_bytes), np.uint8)
        move_bits(np.ascontiguousarray(blocks), rows, self._moves[0])
        return rows.view(self.dtype)[:, : len(self.places)]

    def put(self, raw: Array, blocks: Array) -> None:
        """Write the field into contiguous `blocks`, in which its bits are still zero."""
        from refold.tensors.codecs.ggml.field_kernels import move_bits

        assert (raw.dtype, raw.shape) == (self.dtype, (len(blocks), len(self.places)))
        rows = np.ascontiguousarray(raw)
        if (width := self.row_bytes // self.dtype.itemsize) > len(self.places):
            rows = np.empty((len(raw), width), self.dtype)  # no mask covers the spare bytes
            rows[:, : len(self.places)] = raw
        move_bits(rows.view(np.uint8), blocks, self._moves[1])

    @cached_property
    def _moves(self) -> tuple[Array, Array]:
        """Out of a block, and into it. Bits that travel the same distance share a move."""
        together = defaultdict(list)
        for (element, bit), place in np.ndenumerate(self.places):
            inside, outside = int(place), 8 * self.dtype.itemsize * element + bit
            distance = (inside // 8 - outside // 8, inside % 8 - outside % 8)
            together[outside // 64, distance].append((inside, outside))
        fetches, puts = [], []
        for pairs in together.values():
            insides, outsides = zip(*pairs, strict=True)
            block, row = _window(insides, self.block_bytes), _window(outsides, self.row_bytes)
            turn = (outsides[0] - 8 * row[0]) - (insides[0] - 8 * block[0])
            fetches.append((*block, turn % 64, row[0]))
            puts.append((*row, -turn % 64, block[0]))
        return np.array(fetches, np.uint64), np.array(puts, np.uint64)


def _window(bits: tuple[int, ...], size: int) -> tuple[int, int]:
    """Return the first byte of a word that holds these bits within `size`, and their mask."""
    start = min(min(bits) // 8, size - _WORD)
    return start, sum(1 << (bit - 8 * start) for bit in bits)
