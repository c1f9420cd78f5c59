"""A planned file as a stream of parts of one size, worked out in order and in bounded memory."""

import io
import zlib
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from refold.basics.threads import ordered_map
from refold.containers.output import OutputFile
from refold.tensors.tally import Tally, counting
from refold.write.plan import Plan, Tile
from refold.write.tiles import tile_bytes

PART_BYTES = 8 * 2**20  # S3 wants at least 5 MiB in all but the last
_MOST_PARTS = 10_000

Piece = tuple[int, bytes | memoryview]  # at an offset of the file


@dataclass
class Part:
    file: int
    number: int
    data: bytes  # which the client sends in pieces, where it would copy a bytearray
    tally: Tally  # of the tiles that start in it


def part_spans(size: int, least: int = 0) -> list[range]:
    """Return the bytes of each part of a file. An empty file has one empty part."""
    step = max(least, PART_BYTES, -(-size // _MOST_PARTS))
    return [range(start, min(start + step, size)) for start in range(0, size or 1, step)]


def segment_crcs(plan: Plan, file: int, threads: int) -> list[int]:
    """Work a file out once for the checksums that it stores ahead of their data."""
    segments = plan.files[file].segments
    wanted = (tile for tile in plan.tiles_in_order(file) if segments[tile.segment].crc)
    crcs = [0] * len(segments)
    for tile, data, _ in _work_out(plan, wanted, threads):
        crcs[tile.segment] = zlib.crc32(data, crcs[tile.segment])
    return crcs


def stream_parts(
    plan: Plan,
    file: int,
    first: int,
    patches: Iterable[Piece],
    threads: int,
    check: Callable[[Tally], None],
) -> Iterator[Part]:
    """Yield the parts of a file from number `first` on, with `patches` laid over the tiles."""
    spans = part_spans(plan.files[file].size)[first:]
    start = spans[0].start if spans else plan.files[file].size
    if _is_only_copied(plan.files[file]):  # that needs little memory, so ask a server less often
        plan = replace(plan, tile_bytes=2 * plan.tile_bytes)
    tiles = (tile for tile in plan.tiles_in_order(file) if tile.offset + tile.size > start)
    waiting = deque(sorted(patches, key=lambda patch: patch[0]))
    with closing(_work_out(plan, tiles, threads)) as results:
        current = next(results, None)
        for number, span in enumerate(spans, first):
            buffer, counts = io.BytesIO(bytes(len(span))), Counter[tuple[str, str]]()
            while current and current[0].offset < span.stop:
                tile, data, tally = current
                if tile.offset >= span.start:
                    check(tally)
                    counts.update(tally)
                if not _paste((tile.offset, data), span, buffer):
                    break
                current = next(results, None)
            while waiting and _paste(waiting[0], span, buffer):
                waiting.popleft()
            yield Part(file, number, buffer.getvalue(), counts)


def _is_only_copied(file: OutputFile) -> bool:
    tensors = (segment.tensor for segment in file.segments if segment.size)
    return all(tensor.stored_run(range(1), range(tensor.cols)) for tensor in tensors)


def _work_out(
    plan: Plan, tiles: Iterable[Tile], threads: int
) -> Generator[tuple[Tile, memoryview, Tally], None, None]:
    def work(tile: Tile) -> tuple[Tile, memoryview, Tally]:
        with counting() as tally:
            data = tile_bytes(plan, tile)
        return tile, data, tally

    return ordered_map(work, tiles, threads, memory=lambda tile: 2 * tile.size, ahead=threads)


def _paste(piece: Piece, span: range, part: io.BytesIO) -> bool:
    """Copy what lies within `span` into its part, and return whether the piece ends there."""
    offset, data = piece
    low, high = max(offset, span.start), min(offset + len(data), span.stop)
    if low < high:
        part.seek(low - span.start)
        part.write(data[low - offset : high - offset])
    return offset + len(data) <= span.stop
