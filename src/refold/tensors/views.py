"""Tensors that rearrange others. Build them through `ops`, which cancels what it can."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from refold.storage.blob import Blob
from refold.tensors.arrays import transpose
from refold.tensors.codec import BlockCodec, DType, Plane, common_codec
from refold.tensors.index import (
    Array,
    Index,
    compose,
    cover,
    is_run,
    offset_by,
    positions,
    simplify_index,
    subscript,
)
from refold.tensors.tensor import Planes, Shape, Tensor

ROWS, COLS = 0, 1
_STRIP_BYTES = 2**20  # about what a core's cache holds
_PACKED_STRIPS = 4  # times as large, since each costs more calls and its codes are small
_STRIP_ROWS = 128  # a multiple of every codec's block height


def extent(tensor: Tensor, axis: int) -> int:
    return tensor.cols if axis == COLS else tensor.rows


def _resize(like: Tensor, axis: int, size: int) -> Shape:
    if axis == ROWS:
        return (size, like.cols)
    return (size,) if len(like.shape) == 1 else (like.rows, size)


class Take(Tensor):
    """Some rows or columns of a tensor, in any order."""

    __slots__ = ("axis", "base", "index")

    def __init__(self, base: Tensor, axis: int, index: Index) -> None:
        super().__init__(_resize(base, axis, len(index)), base.codec)
        self.base, self.axis, self.index = base, axis, index

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        return self.base.read(*self._in_base(rows, cols), dtype)

    def read_transposed(self, rows: Index, cols: Index, out: Array) -> None:
        self.base.read_transposed(*self._in_base(rows, cols), out)

    def stored_run(self, rows: Index, cols: Index) -> Blob | None:
        return self.base.stored_run(*self._in_base(rows, cols))

    def _in_base(self, rows: Index, cols: Index) -> tuple[Index, Index]:
        if self.axis == ROWS:
            return compose(self.index, rows), cols
        return rows, compose(self.index, cols)

    @property
    def column_major(self) -> bool:
        return self.base.column_major

    def planes(self) -> Planes | None:
        whole = self.base.planes()
        if whole is None or not isinstance(self.codec, BlockCodec):
            return None
        taken: Planes = {}
        for name, plane in self.codec.planes.items():
            if not plane.block[self.axis]:
                taken[name] = whole[name]
            elif (index := self._index_in(plane)) is None:
                return None
            else:
                taken[name] = Take(whole[name], self.axis, index)
        return taken

    def _index_in(self, plane: Plane) -> Index | None:
        block, width = plane.block[self.axis], plane.width if self.axis == COLS else 1
        if block == width == 1:
            return self.index
        run = cover(self.index)
        ends_well = run.stop % block == 0 or run.stop == extent(self.base, self.axis)
        if not is_run(self.index) or run.start % block or not ends_well:
            return None
        return range(run.start // block * width, -(-run.stop // block) * width)


class Concat(Tensor):
    __slots__ = ("axis", "parts", "starts")

    def __init__(self, parts: Sequence[Tensor], axis: int) -> None:
        self.parts, self.axis = parts, axis
        self.starts = [0, *accumulate(extent(part, axis) for part in parts)]
        codec = common_codec(part.codec for part in parts)
        super().__init__(_resize(parts[0], axis, self.starts[-1]), codec)

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        out = None
        for part, index, place in self._pieces(cols if self.axis == COLS else rows):
            wanted = (rows, index) if self.axis == COLS else (index, cols)
            values = part.read(*wanted, dtype)
            if values.shape == (len(rows), len(cols)):
                return values
            if out is None:
                out = np.empty((len(rows), len(cols)), dtype)
            out[(slice(None), place) if self.axis == COLS else place] = values
        assert out is not None
        return out

    def stored_run(self, rows: Index, cols: Index) -> Blob | None:
        wanted = cols if self.axis == COLS else rows
        part, index, _ = next(self._pieces(wanted))
        if len(index) < len(wanted) or part.codec != self.codec:
            return None
        return part.stored_run(*((rows, index) if self.axis == COLS else (index, cols)))

    @property
    def seams(self) -> Sequence[int]:
        return self.starts[1:-1] if self.axis == ROWS else ()

    def _pieces(self, index: Index) -> Iterator[tuple[Tensor, Index, Any]]:
        """Yield each part that `index` touches, the positions in it, and their place."""
        span = cover(index)
        for i in range(bisect_right(self.starts, span.start) - 1, len(self.parts)):
            start, stop = self.starts[i : i + 2]
            if start >= span.stop:
                return
            if isinstance(index, range):
                chosen: Index = range(bisect_left(index, start), bisect_left(index, stop))
            else:
                chosen = simplify_index(np.flatnonzero((index >= start) & (index < stop)))
            if len(chosen):
                yield self.parts[i], offset_by(compose(index, chosen), -start), subscript(chosen)

    @property
    def column_major(self) -> bool:
        return self.parts[0].column_major

    def planes(self) -> Planes | None:
        codec = self.codec
        if not isinstance(codec, BlockCodec):
            return None
        if any(start % codec.block(self.axis) for start in self.starts[:-1]):
            return None
        each = [planes for part in self.parts if (planes := part.planes()) is not None]
        if len(each) < len(self.parts):
            return None
        joined: Planes = {}
        for name, plane in codec.planes.items():
            pieces = [planes[name] for planes in each]
            if plane.block[self.axis]:
                joined[name] = Concat(pieces, self.axis)
            elif all(piece is pieces[0] for piece in pieces):
                joined[name] = pieces[0]
            else:
                return None
        return joined


class Transposed(Tensor):
    __slots__ = ("base",)

    def __init__(self, base: Tensor) -> None:
        super().__init__((base.cols, base.rows), base.codec)
        self.base = base

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        """Read the base in strips, each of which is turned while it is still in the cache."""
        budget = _STRIP_BYTES * (_PACKED_STRIPS if self.codec.quantized else 1)
        step = -(-budget // (len(rows) * dtype.itemsize * _STRIP_ROWS)) * _STRIP_ROWS
        if len(rows) * len(cols) * dtype.itemsize <= 2 * _STRIP_BYTES or self.base.column_major:
            return transpose(self.base.read(cols, rows, dtype))
        out = np.empty((len(rows), len(cols)), dtype)
        for start in range(0, len(cols), step):
            strip = slice(start, start + step)
            self.base.read_transposed(simplify_index(cols[strip]), rows, out[:, strip])
        return out

    @property
    def column_major(self) -> bool:
        return not self.base.column_major


class Reshaped(Tensor):
    """The same elements in the same order. It is free when the last axis keeps its length."""

    __slots__ = ("base",)

    def __init__(self, base: Tensor, shape: Shape) -> None:
        super().__init__(shape, base.codec)
        self.base = base

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        width = self.base.cols
        if width == self.cols:
            return self.base.read(rows, cols, dtype)
        if self.cols % width == 0 and is_run(cols):
            return self._read_joined_rows(rows, cover(cols), dtype)
        if is_run(rows) and is_run(cols) and len(cols) == self.cols:
            start, count = int(rows[0]) * self.cols, len(rows) * self.cols
            band = range(start // width, -(-(start + count) // width))
            run = self.base.read(band, range(width), dtype).reshape(-1)
            return run[start % width :][:count].reshape(len(rows), -1)
        flat = positions(rows)[:, None] * self.cols + positions(cols)
        needed, where = np.unique(flat // width, return_inverse=True)
        values = self.base.read(simplify_index(needed), range(width), dtype)
        return values[where.reshape(flat.shape), flat % width]

    def stored_run(self, rows: Index, cols: Index) -> Blob | None:
        return self.base.stored_run(rows, cols) if self.base.cols == self.cols else None

    @property
    def seams(self) -> Sequence[int]:
        return self.base.seams if self.base.cols == self.cols else ()

    def _read_joined_rows(self, rows: Index, span: range, dtype: DType) -> Array:
        """Read rows that are each several whole rows of the base, which is the common case."""
        width = self.base.cols
        inner = np.arange(span.start // width, -(-span.stop // width))
        needed = (positions(rows)[:, None] * (self.cols // width) + inner).ravel()
        values = self.base.read(simplify_index(needed), range(width), dtype).reshape(len(rows), -1)
        return values[:, span.start % width :][:, : len(span)]

    @property
    def column_major(self) -> bool:
        return self.base.column_major

    def planes(self) -> Planes | None:
        return self.base.planes() if self.base.cols == self.cols else None
