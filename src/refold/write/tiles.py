"""Writing one tile, and checking one that an earlier run wrote."""

import zlib
from collections import Counter
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from refold.tensors.sharing import sharing
from refold.tensors.tally import counting
from refold.write.disk import copy_at, read_at, write_at
from refold.write.plan import Outcome, Plan, Tile

_WORTH_A_COPY = 2**16  # bytes


def write_bundle(plan: Plan, folder: Path, tiles: list[Tile]) -> list[Outcome]:
    with sharing():
        return [write_tile(plan, folder, tile) for tile in tiles]


def write_tile(plan: Plan, folder: Path, tile: Tile) -> Outcome:
    file = plan.files[tile.file]
    segment, path = file.segments[tile.segment], folder / file.name
    if not segment.crc and tile.size >= _WORTH_A_COPY:
        unchanged = segment.tensor.stored_run(tile.rows, tile.cols)
        if unchanged and copy_at(path, tile.offset, unchanged):
            return Outcome(tile, None, Counter(), 0)  # a later run compares it with its source
    with counting() as tally:
        data = tile_bytes(plan, tile)
    checksum = xxh3_64_intdigest(data)
    write_at(path, [(tile.offset, data)])
    return Outcome(tile, zlib.crc32(data) if segment.crc else None, tally, checksum)


def repair_tile(plan: Plan, folder: Path, tile: Tile, checksum: int | None) -> bool:
    """Write a tile again if it no longer holds what it should, and return whether that was so."""
    path = folder / plan.files[tile.file].name
    found = xxh3_64_intdigest(read_at(path, tile.offset, tile.size))
    if found == checksum:
        return False
    data = tile_bytes(plan, tile)
    if damaged := found != xxh3_64_intdigest(data):
        write_at(path, [(tile.offset, data)])
    return damaged


def tile_bytes(plan: Plan, tile: Tile) -> memoryview:
    tensor = plan.files[tile.file].segments[tile.segment].tensor
    values = tensor.read(tile.rows, tile.cols, tensor.codec.value_type)
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    assert len(data) == tile.size
    return data
