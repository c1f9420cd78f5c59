"""The lazy tensor."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from refold.storage.blob import Blob
from refold.tensors.arrays import copy_transposed
from refold.tensors.codec import Codec, DType
from refold.tensors.index import Array, Index

Shape = tuple[int, ...]
Planes = dict[str, "Tensor"]
Tensors = dict[str, "Tensor"]  # by name


class Tensor(ABC):
    """A shape, a storage type, and a way to read any part.

    Whatever its shape, a tensor is read as a matrix: `cols` is the last axis and `rows` is all the
    others together. That is enough for every layout, since experts and layers are bands of rows.
    """

    __slots__ = ("codec", "cols", "rows", "shape")

    def __init__(self, shape: Shape, codec: Codec) -> None:
        self.shape, self.codec = shape, codec
        self.rows, self.cols = math.prod(shape[:-1]), shape[-1] if shape else 1

    @abstractmethod
    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        """Return the values at these rows and columns, as a matrix that the caller may change.

        It need not be contiguous. Neither index is empty, and a range always rises.
        """

    def read_transposed(self, rows: Index, cols: Index, out: Array) -> None:
        """Fill `out`, which may be some columns of a wider matrix, with the transpose of `read`."""
        copy_transposed(self.read(rows, cols, out.dtype), out)

    def planes(self) -> Planes | None:
        """Return the codes and scales of a block codec, or None if this cuts across blocks."""
        return None

    def stored_run(self, rows: Index, cols: Index) -> Blob | None:
        """Return the range of a file that holds exactly these values in order, if any does."""
        return None

    @property
    def seams(self) -> Sequence[int]:
        """The rows at which one part ends and another begins. Reading across one costs a copy."""
        return ()

    @property
    def column_major(self) -> bool:
        """Whether a few rows of this tensor are a narrow strip of its source."""
        return False

    @property
    def size(self) -> int:
        return self.rows * self.cols

    def array(self, dtype: DType | None = None) -> Array:
        """Return the whole tensor in memory."""
        dtype = self.codec.value_type if dtype is None else dtype
        out = np.empty((self.rows, self.cols), dtype)
        for rows, cols in tiles(self.rows, self.cols, 2**22):
            out[rows.start : rows.stop, cols.start : cols.stop] = self.read(rows, cols, dtype)
        return out.reshape(self.shape)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.codec.name} {list(self.shape)}>"


def tiles(rows: int, cols: int, most: int) -> Iterator[tuple[range, range]]:
    """Yield consecutive pieces of a row-major matrix, of at most `most` elements each."""
    if cols > most:
        for row in range(rows):
            for start in range(0, cols, most):
                yield range(row, row + 1), range(start, min(start + most, cols))
    elif cols:
        band = most // cols
        for start in range(0, rows, band):
            yield range(start, min(start + band, rows)), range(cols)
