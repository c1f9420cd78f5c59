"""Tensors that lie in a file or in memory."""

import math

import numpy as np

from refold.storage.blob import Blob
from refold.tensors.arrays import cast
from refold.tensors.codec import Codec, DType, Scalar, scalar_of
from refold.tensors.index import Array, Index, cover, is_run, pick, positions
from refold.tensors.tensor import Shape, Tensor

_GAP_WORTH_READING = 64  # bytes; skipping less costs more than reading through it
_ROWS_WORTH_A_READ = 32
_SPAN_BYTES = 2**25


class Stored(Tensor):
    """Row-major elements in a blob, with `pitch` elements from one row to the next."""

    __slots__ = ("blob", "pitch")
    codec: Scalar

    def __init__(self, blob: Blob, shape: Shape, codec: Scalar, pitch: int | None = None) -> None:
        super().__init__(shape, codec)
        self.blob, self.pitch = blob, self.cols if pitch is None else pitch

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        stored, band, span = self.codec.dtype, cover(rows), cover(cols)
        length = (len(band) - 1) * self.pitch + len(span)
        unwanted = (length - len(rows) * len(span)) * stored.itemsize
        # A band of permuted rows starts and ends inside a head, so a little of it is unwanted.
        if unwanted <= max(_GAP_WORTH_READING * len(rows), length * stored.itemsize // 8):
            flat = np.empty(length, stored)
            start = (band.start * self.pitch + span.start) * stored.itemsize
            self.blob.read_into(start, flat.view(np.uint8).data)
            strides = (self.pitch * stored.itemsize, stored.itemsize)
            values = np.ndarray((len(band), len(span)), stored, flat.view(np.uint8), 0, strides)
            values = pick(values, 0, rows, band.start)
        elif len(span) == self.pitch and (runs := _long_runs(rows)):
            values = np.concatenate([self.read(run, span, stored) for run in runs])
        else:
            offsets = (positions(rows) * self.pitch + span.start) * stored.itemsize
            values = self.blob.gather(offsets, len(span) * stored.itemsize).view(stored)
        return cast(pick(values, 1, cols, span.start), dtype)

    def stored_run(self, rows: Index, cols: Index) -> Blob | None:
        if not (is_run(rows) and is_run(cols) and (len(rows) == 1 or len(cols) == self.pitch)):
            return None
        item = self.codec.dtype.itemsize
        start = int(rows[0]) * self.pitch + int(cols[0])
        return self.blob.part(start * item, len(rows) * len(cols) * item)


def _long_runs(rows: Index) -> list[range] | None:
    """Return the rows as ranges if those are long, as the heads of a fused QKV are."""
    wanted = positions(rows)
    breaks = np.flatnonzero(np.diff(wanted) != 1) + 1
    if len(rows) < _ROWS_WORTH_A_READ * (len(breaks) + 1):
        return None
    return [range(int(run[0]), int(run[-1]) + 1) for run in np.split(wanted, breaks)]


class Strided(Tensor):
    """Elements at any strides. Slow, so it serves only what `Stored` cannot describe."""

    __slots__ = ("blob", "strides")
    codec: Scalar

    def __init__(self, blob: Blob, shape: Shape, codec: Scalar, strides: Shape) -> None:
        super().__init__(shape, codec)
        self.blob, self.strides = blob, strides

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        stored = self.codec.dtype
        leading = np.unravel_index(positions(rows), self.shape[:-1] or (1,))
        starts = np.zeros(len(rows), np.int64)
        for index, stride in zip(leading, self.strides[:-1], strict=False):
            starts += index * stride
        places = starts[:, None] + positions(cols) * self.strides[-1]
        span = cover(places)
        if len(span) * stored.itemsize <= _SPAN_BYTES:
            data = self.blob.read(span.start * stored.itemsize, len(span) * stored.itemsize)
            return cast(np.frombuffer(data, stored)[places - span.start], dtype)
        elements = self.blob.gather(places.ravel() * stored.itemsize, stored.itemsize)
        return cast(elements.view(stored).reshape(places.shape), dtype)


class InMemory(Tensor):
    __slots__ = ("matrix",)

    def __init__(self, values: Array) -> None:
        super().__init__(values.shape, scalar_of(values.dtype))
        self.matrix = values.reshape(self.rows, self.cols)

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        return cast(np.array(pick(pick(self.matrix, 0, rows, 0), 1, cols, 0)), dtype)


class Zeros(Tensor):
    __slots__ = ()

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        return np.zeros((len(rows), len(cols)), dtype)


def stored_bytes(shape: Shape, codec: Codec) -> int:
    """Return the size of a row-major array of a scalar type."""
    return math.prod(shape) * codec.value_bits // 8
