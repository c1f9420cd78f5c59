"""Output files cut into tiles. The cut is the same on every run, whoever runs it."""

import heapq
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import NamedTuple

from refold.basics.errors import RefoldError
from refold.containers.output import OutputFile
from refold.layouts.common.layout import Draft
from refold.storage.provenance import Provenance
from refold.storage.read_log import ReadLog
from refold.tensors.sharing import Sharer
from refold.tensors.tally import Tally
from refold.tensors.tensor import Tensor, tiles

TILE_BYTES = 4 * 2**20
# A band of a transposed tensor is a strip of its source, and a wider strip takes fewer reads.
_TRANSPOSED_FACTOR = 4
# A filesystem lets one thread at a time write to a file, so a few files advance together.
_FILES_AT_ONCE = 4


class Tile(NamedTuple):
    """One contiguous write."""

    file: int
    segment: int
    rows: range
    cols: range
    offset: int
    size: int
    follows: bool = False  # whether it is made from the same reads as the tile before it


class Outcome(NamedTuple):
    """What writing a tile showed."""

    tile: Tile
    crc: int | None
    tally: Tally
    checksum: int  # by which a later run sees whether the tile is still whole


@dataclass(frozen=True)
class Plan:
    files: Sequence[OutputFile]
    in_folder: bool = True
    files_at_once: int = 1
    tile_bytes: int = field(default_factory=lambda: TILE_BYTES)
    reads: ReadLog = field(default_factory=ReadLog)  # where its local sources log theirs

    def __post_init__(self) -> None:
        seen: set[str] = set()
        for file in self.files:
            if file.name in seen:
                raise RefoldError(f"The output would have two files named {file.name}.")
            seen.add(file.name)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def tile_total(self) -> int:
        """The bytes that tiles write, which leaves out padding and checksums."""
        return sum(segment.size for file in self.files for segment in file.segments)

    def tiles(self) -> Iterator[Tile]:
        numbers = range(len(self.files))
        for first in numbers[:: self.files_at_once]:
            each = (bundles(self._tiles_of(n)) for n in numbers[first : first + self.files_at_once])
            yield from chain.from_iterable(heapq.merge(*each, key=self._share_before))

    def tiles_in_order(self, file: int) -> Iterator[Tile]:
        """Yield the tiles of one file by their offsets, for a destination that cannot seek."""
        segments = self.files[file].segments
        for number in sorted(range(len(segments)), key=lambda number: segments[number].offset):
            yield from self._tiles_of_segment(file, number)

    def _share_before(self, bundle: Sequence[Tile]) -> float:
        return bundle[0].offset / self.files[bundle[0].file].size

    def gaps(self, file: int) -> Iterator[range]:
        """Yield the ranges of a file that no tile writes."""
        end = 0
        for segment in sorted(self.files[file].segments, key=lambda segment: segment.offset):
            yield range(end, segment.offset)
            end = max(end, segment.offset + segment.size)
        yield range(end, self.files[file].size)

    def _tiles_of(self, file: int) -> Iterator[Tile]:
        sharers: dict[Tensor, list[int]] = {}
        for number, segment in enumerate(self.files[file].segments):
            if isinstance(segment.tensor, Sharer) and segment.tensor.size:
                sharers.setdefault(segment.tensor.source, []).append(number)
            else:
                yield from self._tiles_of_segment(file, number)
        for source, numbers in sharers.items():
            yield from self._tiles_together(file, numbers, source.rows)

    def _tiles_of_segment(self, file: int, number: int) -> Iterator[Tile]:
        segment = self.files[file].segments[number]
        tensor, offset = segment.tensor, segment.offset
        item = tensor.codec.value_type.itemsize
        budget = self.tile_bytes * (_TRANSPOSED_FACTOR if tensor.column_major else 1)
        for rows, cols in _cut(tensor, max(1, budget // max(item, 2))):
            size = len(rows) * len(cols) * item
            yield Tile(file, number, rows, cols, offset, size)
            offset += size

    def _tiles_together(self, file: int, numbers: Sequence[int], rows: int) -> Iterator[Tile]:
        """Yield the same band of rows of each of these segments, and then the next band."""
        segments = {number: self.files[file].segments[number] for number in numbers}
        step = max(1, self.tile_bytes * rows // (2 * sum(s.size for s in segments.values())))
        for top in range(0, rows, step):
            band = range(top, min(top + step, rows))
            for number, segment in segments.items():
                cols, pitch = range(segment.tensor.cols), segment.size // rows
                offset, size = segment.offset + top * pitch, len(band) * pitch
                yield Tile(file, number, band, cols, offset, size, follows=number != numbers[0])


def bundles(tiles: Iterable[Tile]) -> Iterator[list[Tile]]:
    """Yield each tile with those that follow it. One thread should write them all."""
    bundle: list[Tile] = []
    for tile in tiles:
        if bundle and not tile.follows:
            yield bundle
            bundle = []
        bundle.append(tile)
    if bundle:
        yield bundle


def plan_files(draft: Draft, sources: Provenance) -> Plan:
    """Plan the files of a draft that is read from `sources`."""
    files, reads = draft.files(), sources.reads or ReadLog()
    if len(draft.ranks) > 1:  # they take slices of the same source bytes, which are then read once
        return Plan(files, draft.in_folder, len(files), reads=reads)
    local = all(map(os.path.isabs, sources.versions))  # a URL's cache serves one reader best
    return Plan(files, draft.in_folder, _FILES_AT_ONCE if local else 1, reads=reads)


def _cut(tensor: Tensor, most: int) -> Iterator[tuple[range, range]]:
    """Yield tiles of at most `most` elements, which cross no seam between large parts."""
    edges = [0]
    for seam in tensor.seams:
        if 4 * (seam - edges[-1]) * tensor.cols >= most:
            edges.append(seam)
    for top, bottom in pairwise([*edges, tensor.rows]):
        for rows, cols in tiles(bottom - top, tensor.cols, most):
            yield range(top + rows.start, top + rows.stop), cols
