"""GPTQ's and AWQ's codes in MLX's form: `(code - zero) * scale` is `code * scale + offset`."""

from functools import partial

import numpy as np

from refold.tensors import ops
from refold.tensors.codec import F32, I64, U8, DType
from refold.tensors.codecs.mlx import types
from refold.tensors.codecs.scaled import Scaled
from refold.tensors.computed import Computed
from refold.tensors.index import Array, Index, cover, pick, positions, simplify_index
from refold.tensors.packed import Packed
from refold.tensors.tensor import Tensor
from refold.tensors.views import ROWS, Reshaped, Take

_RELEASES = {f"{name}{bits}": bits for name in ("AWQ", "GPTQ") for bits in types.WIDTHS}


def as_affine(tensor: Tensor, reads_values: bool) -> Tensor | None:
    """Return the same codes and scales in an affine type, if their groups allow it."""
    if tensor.codec.name not in _RELEASES:
        return None
    if isinstance(tensor, Take) and tensor.axis == ROWS:
        whole = as_affine(tensor.base, reads_values)
        return None if whole is None else ops.take(whole, 0, tensor.index)
    if isinstance(tensor, Reshaped) and tensor.cols == tensor.base.cols:
        whole = as_affine(tensor.base, reads_values)
        return None if whole is None else ops.reshape(whole, tensor.shape)
    return _move_codes(tensor, reads_values) if isinstance(tensor, Scaled) else None


def _move_codes(tensor: Scaled, reads_values: bool) -> Tensor | None:
    scales, zeros, groups = tensor.scaling.scales, tensor.scaling.zeros, tensor.scaling.groups
    group = tensor.cols // scales.cols if groups else tensor.scaling.block[1]
    sizes = [size for size in types.GROUP_SIZES if not (group % size or tensor.cols % size)]
    precision = types.precision_of(scales.codec)
    if not (group and sizes and zeros and precision):
        return None
    in_order = np.arange(tensor.cols) // group
    if groups and reads_values and not np.array_equal(groups.array(I64.dtype), in_order):
        return None
    form, repeats = types.Form(_RELEASES[tensor.codec.name], sizes[-1]), group // sizes[-1]
    codec = types.stored_type(form, precision)
    readers = {
        types.CODES: partial(_stream, tensor.codes, form.bits),
        types.SCALES: partial(_numbers, scales, None, repeats),
        types.OFFSETS: partial(_numbers, scales, zeros, repeats),
    }
    planes: dict[str, Tensor] = {
        name: Computed(plane.shape(tensor.rows, tensor.cols), plane.codec, readers[name])
        for name, plane in codec.planes.items()
    }
    return Packed(tensor.shape, codec, planes)


def _stream(codes: Tensor, width: int, rows: Index, cols: Index, dtype: DType) -> Array:
    from refold.tensors.codecs.field_streams import pack_fields

    span = cover(cols)
    octets = range(span.start // width, -(-span.stop // width))
    fields = codes.read(rows, range(8 * octets.start, 8 * octets.stop), U8.dtype)
    stream = pack_fields(np.ascontiguousarray(fields), width).reshape(len(rows), -1)
    return pick(stream, 1, cols, octets.start * width)


def _numbers(
    scales: Tensor, zeros: Tensor | None, repeats: int, rows: Index, cols: Index, dtype: DType
) -> Array:
    needed, where = np.unique(positions(cols) // repeats, return_inverse=True)
    values = scales.read(rows, simplify_index(needed), F32.dtype)
    if zeros is not None:
        values = -zeros.read(rows, simplify_index(needed), F32.dtype) * values
    return values[:, where]
