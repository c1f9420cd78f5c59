"""Integers of fewer than eight bits, packed along the rows of a tensor of bytes or words."""

from typing import Literal

import numpy as np

from refold.tensors.arrays import cast
from refold.tensors.codec import U8, DType
from refold.tensors.index import Array, Index, cover, pick
from refold.tensors.tensor import Tensor

# `low` is one little-endian stream of bits. The others are for nibbles: `high` starts each byte
# with its high one, and `interleaved` fills a 32-bit word with fields 0, 2, 4, 6, 1, 3, 5, 7.
Order = Literal["low", "high", "interleaved"]
_ALIGNED = 32  # this many fields of any width end on a word


class BitFields(Tensor):
    """The first `count` fields of each row of `packed`."""

    __slots__ = ("order", "packed", "width")

    def __init__(self, packed: Tensor, width: int, count: int, order: Order = "low") -> None:
        super().__init__((*packed.shape[:-1], count), U8)
        self.packed, self.width, self.order = packed, width, order

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        word, span = self.packed.codec.value_type, cover(cols)
        start, word_bits = span.start // _ALIGNED * _ALIGNED, 8 * word.itemsize
        words = range(start * self.width // word_bits, -(-span.stop * self.width // word_bits))
        packed = np.ascontiguousarray(self.packed.read(rows, words, word)).view(np.uint8)
        return cast(pick(self._split(packed), 1, cols, start), dtype)

    @property
    def column_major(self) -> bool:
        return self.packed.column_major

    def _split(self, packed: Array) -> Array:
        from refold.tensors.codecs import field_streams

        if self.width != 4 or self.order == "low":
            return field_streams.split_fields(packed, self.width)
        if self.order == "high":
            return field_streams.split_nibbles(packed, high_first=True)
        return field_streams.split_interleaved_nibbles(packed)
