"""Tensors whose every block is worked out from the same block of others."""

from collections.abc import Callable
from functools import partial

import numpy as np

from refold.tensors.codec import DType, Scalar
from refold.tensors.computed import Computed
from refold.tensors.index import Array, Index, cover, pick
from refold.tensors.tensor import Shape, Tensor

# From rows, and a range of the blocks in each, to an array with one row for each block.
BlockFunction = Callable[[Index, range], Array]


def blockwise(
    shape: Shape, codec: Scalar, width: int, function: BlockFunction, *, cost: int = 1
) -> Tensor:
    """Return a tensor with `width` elements to a block. `cost` is as for `Computed`."""
    return Computed(shape, codec, partial(_compute, width, function), cost=cost)


def read_blocks(
    tensor: Tensor, width: int, rows: Index, blocks: range, dtype: DType | None = None
) -> Array:
    """Return a contiguous array with one row for each block of `width` elements."""
    cols = range(blocks.start * width, blocks.stop * width)
    values = tensor.read(rows, cols, tensor.codec.value_type if dtype is None else dtype)
    return np.ascontiguousarray(values).reshape(-1, width)


def _compute(width: int, function: BlockFunction, rows: Index, cols: Index, dtype: DType) -> Array:
    span = cover(cols)
    blocks = range(span.start // width, -(-span.stop // width))
    return pick(function(rows, blocks).reshape(len(rows), -1), 1, cols, blocks.start * width)
