"""A tensor that ranks saved as chunks: boxes that tile it."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from refold.basics.errors import RefoldError
from refold.containers.torch_reader import read_torch
from refold.storage.blob import Blob
from refold.tensors.codec import DType, Scalar
from refold.tensors.index import Array, Index, cover, positions, simplify_index, subscript
from refold.tensors.tensor import Shape, Tensor

_CELLS_FOR_EACH_CHUNK = 64  # savers cut along a grid, which has one cell for each chunk


class Chunk(NamedTuple):
    start: Shape
    shape: Shape
    values: Tensor | Blob  # a blob is a small file of `torch.save`


class Chunked(Tensor):
    """Chunks, none of them empty, that tile `shape`. Each is opened when a read first needs it."""

    __slots__ = ("chunks", "first_rows", "last_rows")
    codec: Scalar

    def __init__(self, shape: Shape, codec: Scalar, chunks: Sequence[Chunk], name: str) -> None:
        super().__init__(shape, codec)
        self.chunks = chunks
        starts = np.array([chunk.start for chunk in chunks], np.int64, ndmin=2)
        stops = starts + np.array([chunk.shape for chunk in chunks], np.int64, ndmin=2)
        _require_tiling(shape, starts, stops, name)
        steps = np.array([math.prod(shape[i + 1 : -1]) for i in range(len(shape) - 1)], np.int64)
        self.first_rows, self.last_rows = starts[:, :-1] @ steps, (stops[:, :-1] - 1) @ steps

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        band = cover(rows)
        near = np.flatnonzero((self.first_rows < band.stop) & (self.last_rows >= band.start))
        leading = np.unravel_index(positions(rows), self.shape[:-1] or (1,))
        out = None
        for chunk in map(self.chunks.__getitem__, near.tolist()):
            at_rows, its_rows = _inside(leading, chunk.start[:-1], chunk.shape[:-1])
            at_cols, its_cols = _inside([positions(cols)], chunk.start[-1:], chunk.shape[-1:])
            if not len(at_rows) or not len(at_cols):
                continue
            stored = chunk.values
            if isinstance(stored, Blob):
                stored = _open_chunk(stored, chunk.shape, self.codec)
            values = stored.read(its_rows, its_cols, dtype)
            if values.shape == (len(rows), len(cols)):
                return values
            if out is None:
                out = np.empty((len(rows), len(cols)), dtype)
            if isinstance(at_rows, range) or isinstance(at_cols, range):
                out[subscript(at_rows), subscript(at_cols)] = values
            else:
                out[np.ix_(at_rows, at_cols)] = values
        assert out is not None
        return out


def _inside(places: Sequence[Array], start: Shape, shape: Shape) -> tuple[Index, Index]:
    """Return which of the places lie in a box, and their row-major positions in it."""
    within, flat = np.ones(len(places[0]), bool), np.zeros(len(places[0]), np.int64)
    for place, first, size in zip(places, start, shape, strict=False):
        within &= (place >= first) & (place < first + size)
        flat = flat * size + place - first
    return simplify_index(np.flatnonzero(within)), simplify_index(flat[within])


@lru_cache(maxsize=1024)
def _open_chunk(blob: Blob, shape: Shape, codec: Scalar) -> Tensor:
    tensor = read_torch(blob)
    if not isinstance(tensor, Tensor) or (tensor.shape, tensor.codec) != (shape, codec):
        raise RefoldError(
            f"{blob.name}: is not the {codec.name} tensor of shape {list(shape)} that "
            ".metadata lists. The files may come from different checkpoints."
        )
    return tensor


def _require_tiling(shape: Shape, starts: Array, stops: Array, name: str) -> None:
    """Marks each chunk on the grid of all their edges."""
    if (stops > shape).any():
        raise RefoldError(f"{name}: damaged. A chunk lies outside its shape, {list(shape)}.")
    edges = [np.unique([0, size, *starts[:, i], *stops[:, i]]) for i, size in enumerate(shape)]
    cells = [len(axis) - 1 for axis in edges]
    if math.prod(cells) > _CELLS_FOR_EACH_CHUNK * (len(starts) + _CELLS_FOR_EACH_CHUNK):
        raise RefoldError(f"{name}: damaged. Its chunks are scattered, and cannot tile it.")
    covered = np.zeros(cells, bool)
    lows, highs = np.empty_like(starts), np.empty_like(stops)
    for i, axis in enumerate(edges):
        lows[:, i], highs[:, i] = axis.searchsorted(starts[:, i]), axis.searchsorted(stops[:, i])
    for start, low, high in zip(starts.tolist(), lows.tolist(), highs.tolist(), strict=True):
        box = tuple(map(slice, low, high))
        if covered[box].any():
            raise RefoldError(f"{name}: damaged. The chunk at {start} overlaps another.")
        covered[box] = True
    if not covered.all():
        cell = np.unravel_index(covered.argmin(), cells)
        gap = [int(axis[i]) for axis, i in zip(edges, cell, strict=True)]
        raise RefoldError(
            f"{name}: the chunk at {gap} is missing. The save may have been interrupted; "
            "use an earlier checkpoint."
        )
