"""A ternary student as plain arrays, and as ggml's TQ blocks."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from refold.basics.errors import RefoldError
from refold.tensors import ops
from refold.tensors.codec import Codec
from refold.tensors.codecs.ggml import arrays as ggml_arrays
from refold.tensors.codecs.ggml.arrays import Column
from refold.tensors.codecs.ggml.blockwise import blockwise
from refold.tensors.codecs.ggml.meanings import Halves, Integers
from refold.tensors.codecs.ternary import TQ_BLOCK, Ternary
from refold.tensors.index import Array, Index
from refold.tensors.packed import Packed
from refold.tensors.tensor import Planes, Shape, Tensor

_MEANINGS = {"codes": Integers(-1, 1), "scales": Halves()}


def array_shapes(shape: Shape, codec: Ternary) -> dict[str, Shape]:
    return {"codes": shape, "scales": (*shape[:-1], shape[-1] // codec.group_size)}


def unpack(name: str, tensor: Tensor) -> Planes:
    codec, planes = _parts(tensor)
    return _check_planes(name, planes, tensor.shape, codec)


def pack(name: str, arrays: Mapping[str, Tensor], shape: Shape, codec: Ternary) -> Tensor:
    return Packed(shape, codec, _check_planes(name, arrays, shape, codec))


def export(name: str, tensor: Tensor, container: Codec) -> Tensor:
    """Return the same weights in TQ1_0 or TQ2_0."""
    codec, planes = _parts(tensor)
    if codec.group_size % TQ_BLOCK:
        raise RefoldError(
            f"{name}: has a scale for each {codec.group_size} values, and {container.name} stores "
            f"one for each block of {TQ_BLOCK}, so a scale must cover whole blocks. Use a "
            f"group_size that is a multiple of {TQ_BLOCK}, keep the student in the codebook "
            "layout, or give the tensor another type, such as q8_0."
        )
    groups = np.arange(tensor.cols // TQ_BLOCK) // (codec.group_size // TQ_BLOCK)
    scales = ops.take(ops.matrix(planes["scales"]), 1, groups)
    return ggml_arrays.pack(name, planes | {"scales": scales}, tensor.shape, container)


def _parts(tensor: Tensor) -> tuple[Ternary, Planes]:
    planes = tensor.planes()
    assert isinstance(tensor.codec, Ternary) and planes is not None
    return tensor.codec, planes


def _check_planes(name: str, arrays: Mapping[str, Tensor], shape: Shape, codec: Ternary) -> Planes:
    """Return planes whose reading fails at a code that is not ternary, or a scale beyond f16."""
    planes = {}
    for key, array_shape in array_shapes(shape, codec).items():
        column = Column(name, key, array_shape, 1, _MEANINGS[key], codec.container.name)
        read = partial(_read_and_check, column, arrays[key])
        planes[key] = blockwise(array_shape, column.meaning.codec, 1, read, cost=2)
    return planes


def _read_and_check(column: Column, array: Tensor, rows: Index, cols: range) -> Array:
    return column.meaning.values(column.read_raw(array, rows, cols))
