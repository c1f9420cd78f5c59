"""Slicing, joining and reordering. Each edits a description, and undoing one gives back the source.

`axis` counts as in NumPy, on a vector or a matrix. A tensor of more axes is taken as its matrix.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from refold.storage.blob import Blob
from refold.tensors.codec import Scalar
from refold.tensors.index import Index, compose, is_run, positions, simplify_index
from refold.tensors.leaves import Stored, Strided, Zeros
from refold.tensors.tensor import Shape, Tensor
from refold.tensors.views import COLS, ROWS, Concat, Reshaped, Take, Transposed, extent


def reshape(tensor: Tensor, shape: Shape) -> Tensor:
    assert math.prod(shape) == tensor.size, (tensor, shape)
    if tensor.shape == shape:
        return tensor
    if isinstance(tensor, Reshaped):
        return reshape(tensor.base, shape)
    if isinstance(tensor, Stored) and tensor.pitch == tensor.cols:
        return Stored(tensor.blob, shape, tensor.codec)
    return Reshaped(tensor, shape)


def matrix(tensor: Tensor) -> Tensor:
    return reshape(tensor, (tensor.rows, tensor.cols))


def transpose(tensor: Tensor) -> Tensor:
    return matrix(tensor.base) if isinstance(tensor, Transposed) else Transposed(tensor)


def take(tensor: Tensor, axis: int, index: Index) -> Tensor:
    return _take(tensor, _side(tensor, axis), simplify_index(index))


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return _concat(parts, _side(parts[0], axis))


def weave(parts: Sequence[Tensor], order: Index) -> Tensor:
    """Return `take(concat(parts, 0), 0, order)`, as a plain slice if it only undoes a split."""
    side = _side(parts[0], 0)
    roots, indexes = zip(*(_root(part, side) for part in parts), strict=True)
    if all(root is roots[0] for root in roots):
        index = compose(np.concatenate([positions(index) for index in indexes]), order)
        if isinstance(index, range):
            return _take(roots[0], side, index)
    return _take(_concat(parts, side), side, order)


def stack(parts: Sequence[Tensor]) -> Tensor:
    """Join along a new first axis."""
    return reshape(_concat(parts, ROWS), (len(parts), *parts[0].shape))


def unstack(tensor: Tensor) -> list[Tensor]:
    """Return the slices along the first of two or more axes."""
    count, *rest = tensor.shape
    band = tensor.rows // count
    bands = (_take(tensor, ROWS, range(i * band, (i + 1) * band)) for i in range(count))
    return [reshape(part, tuple(rest)) for part in bands]


def pad(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Append zeros along `axis`, up to `size`."""
    shape = list(tensor.shape)
    shape[axis] = size - shape[axis]
    return concat([tensor, Zeros(tuple(shape), tensor.codec)], axis) if shape[axis] else tensor


def strided(blob: Blob, shape: Shape, codec: Scalar, strides: Shape) -> Tensor:
    """Return a view of a blob, with strides in elements, as the fastest tensor that fits."""
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True)):
        return Stored(blob, shape, codec)
    if len(shape) == 2 and strides[1] == 1 and strides[0] > shape[1]:
        return Stored(blob, shape, codec, strides[0])
    if len(shape) == 2 and strides[0] == 1 and strides[1] >= shape[0]:
        return Transposed(Stored(blob, shape[::-1], codec, strides[1]))
    return Strided(blob, shape, codec, strides)


def _side(tensor: Tensor, axis: int) -> int:
    return COLS if len(tensor.shape) == 1 else axis


def _take(tensor: Tensor, side: int, index: Index) -> Tensor:
    if isinstance(index, range):
        if index == range(extent(tensor, side)):
            return tensor if len(tensor.shape) == 1 else matrix(tensor)
        if isinstance(tensor, Concat) and tensor.axis == side and is_run(index):
            for part, start in zip(tensor.parts, tensor.starts, strict=False):
                if start <= index.start and index.stop <= start + extent(part, side):
                    return _take(part, side, range(index.start - start, index.stop - start))
    if isinstance(tensor, Take) and tensor.axis == side:
        # Any other composition would cost an array for each tensor instead of one for all.
        composed = compose(tensor.index, index)
        if isinstance(composed, range):
            return _take(tensor.base, side, composed)
    return Take(tensor, side, index)


def _concat(parts: Sequence[Tensor], side: int) -> Tensor:
    assert len({extent(part, 1 - side) for part in parts}) == 1, parts
    if len(parts) == 1:
        return parts[0]
    slices = [part for part in parts if isinstance(part, Take) and part.axis == side]
    if len(slices) == len(parts) and all(
        a.base is b.base and is_run(a.index) and is_run(b.index) and a.index[-1] + 1 == b.index[0]
        for a, b in pairwise(slices)
    ):
        return _take(slices[0].base, side, range(slices[0].index[0], slices[-1].index[-1] + 1))
    return Concat(parts, side)


def _root(tensor: Tensor, side: int) -> tuple[Tensor, Index]:
    """Return the tensor that this one selects from along `side`, and the selection."""
    index: Index = range(extent(tensor, side))
    while isinstance(tensor, Take) and tensor.axis == side:
        index = compose(tensor.index, index)
        tensor = tensor.base
    return tensor, index
