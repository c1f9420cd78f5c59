"""Tensors in a block codec: decoded when values are read, and encoded when planes are."""

import math
from functools import partial
from itertools import pairwise

import numpy as np

from refold.basics.errors import RefoldError
from refold.tensors.arrays import bits, cast
from refold.tensors.codec import BF16, F32, BlockCodec, DType
from refold.tensors.computed import Computed, is_stored
from refold.tensors.index import Array, Index, cover, is_run, pick, positions, simplify_index
from refold.tensors.leaves import InMemory, Stored, stored_bytes
from refold.tensors.tensor import Planes, Shape, Tensor

_SHORT_ROW = 4096  # bytes
_TWO_OR_MORE = 0x4000  # the top bit of the exponent of a bfloat16


class Packed(Tensor):
    """Each plane is a tensor whose matrix has the shape that its `Plane` gives."""

    __slots__ = ("_planes",)
    codec: BlockCodec

    def __init__(self, shape: Shape, codec: BlockCodec, planes: Planes) -> None:
        super().__init__(shape, codec)
        self._planes = planes
        for name, plane in codec.planes.items():
            assert (planes[name].rows, planes[name].cols) == plane.shape(self.rows, self.cols)

    def planes(self) -> Planes:
        return self._planes

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        band, where = _whole_blocks(rows, self.codec.block(0), self.rows)
        span = _widen_to_blocks(cover(cols), self.codec.block(1), self.cols)
        values = self.codec.decode(self._read_planes(band, span), (len(band), len(span)), dtype)
        return cast(pick(pick(values, 0, where, 0), 1, cols, span.start), dtype)

    def read_transposed(self, rows: Index, cols: Index, out: Array) -> None:
        if self.codec.transposes_into(out.dtype) and self.codec.block(0) == 1 and is_run(cols):
            span = _widen_to_blocks(cover(cols), self.codec.block(1), self.cols)
            self.codec.decode_transposed(self._read_planes(rows, span), cols[0] - span.start, out)
        else:
            super().read_transposed(rows, cols, out)

    def _read_planes(self, band: Index, span: range) -> dict[str, Array]:
        """Return what these whole blocks store."""
        arrays = {}
        for name, plane in self.codec.planes.items():
            down, across = plane.block
            plane_rows = _block_numbers(band, down) if down else range(1)
            blocks = range(span.start // across, -(-span.stop // across)) if across else range(1)
            plane_cols = range(blocks.start * plane.width, blocks.stop * plane.width)
            array = _read_plane(self._planes[name], plane_rows, plane_cols, plane.codec.dtype)
            arrays[name] = np.ascontiguousarray(array)
        return arrays


def _read_plane(plane: Tensor, rows: Index, cols: range, dtype: DType) -> Array:
    """Read part of a plane. One read of short rows whole beats a read for much of each."""
    short = isinstance(plane, Stored) and plane.pitch * dtype.itemsize <= _SHORT_ROW
    if short and 3 * len(cols) > plane.cols:
        return plane.read(rows, range(plane.cols), dtype)[:, cols.start : cols.stop]
    return plane.read(rows, cols, dtype)


def size_in_bytes(tensor: Tensor) -> int:
    """Return what a tensor takes in its own type."""
    planes = tensor.planes() if tensor.codec.quantized else None
    return sum(stored_bytes(part.shape, part.codec) for part in (planes or {"": tensor}).values())


def encode(
    tensor: Tensor, codec: BlockCodec, name: str, importance: Array | Tensor | None = None
) -> Packed:
    """Return `tensor` quantized. `name` is for errors.

    `importance` has a row of column weights for each band, the bands being equal runs of rows: one
    for a matrix, and one for each expert of a stack. A type that has no use for it ignores it.
    A lazy one is read as it is needed, so whoever made it must have checked its values.
    """
    if not codec.fits(tensor.cols):
        raise RefoldError(
            f"{name}: rows of {tensor.cols} values do not divide into {codec.name} blocks of "
            f"{codec.block(1)}. Choose another type."
        )
    if importance is None and codec.needs_importance:
        raise RefoldError(f"{name}: {codec.name} cannot be made without an importance matrix.")
    weights = None
    if importance is not None and codec.uses_importance:
        weights = _check_importance(importance, tensor, name)
    planes: Planes = {}
    for plane_name, plane in codec.planes.items():
        shape = plane.shape(tensor.rows, tensor.cols)
        compute = partial(_encode_plane, tensor, codec, plane_name, name, weights)
        cost = max(1, -(-tensor.size // max(1, shape[0] * shape[1])))
        planes[plane_name] = Computed(shape, plane.codec, compute, cost=cost)
    return Packed(tensor.shape, codec, planes)


def _check_importance(importance: Array | Tensor, tensor: Tensor, name: str) -> Tensor:
    bands, cols = importance.shape
    if cols != tensor.cols or not bands or tensor.rows % bands:
        raise RefoldError(
            f"{name}: an importance of {bands} by {cols} does not fit {tensor.rows} rows of "
            f"{tensor.cols} values."
        )
    if isinstance(importance, Tensor):
        return importance
    importance = np.ascontiguousarray(importance, np.float32)
    if not (np.isfinite(importance) & (importance >= 0)).all():
        raise RefoldError(f"{name}: its importance holds a NaN, an infinity or a negative number.")
    return InMemory(importance)


def _encode_plane(
    tensor: Tensor,
    codec: BlockCodec,
    plane_name: str,
    name: str,
    importance: Tensor | None,
    rows: Index,
    cols: Index,
    dtype: DType,
) -> Array:
    plane = codec.planes[plane_name]
    down = plane.block[0] or tensor.rows
    across = plane.block[1] or tensor.cols
    # A scale depends on all of its block, so every block that is touched is read whole.
    tall, wide = (
        extent if any(not other.block[axis] for other in codec.planes.values()) else block
        for axis, extent, block in (
            (0, tensor.rows, codec.block(0)),
            (1, tensor.cols, codec.block(1)),
        )
    )
    if importance is not None:  # some types weigh a value against all of its row
        wide = tensor.cols
    groups, where = _whole_blocks(rows, -(-tall // down), plane.shape(tensor.rows, 1)[0])
    band = (positions(groups)[:, None] * down + np.arange(down)).ravel()
    wanted = cover(cols)
    blocks = range(wanted.start // plane.width, -(-wanted.stop // plane.width))
    span = _widen_to_blocks(range(blocks.start * across, blocks.stop * across), wide, tensor.cols)
    narrow = codec.encodes_bf16 and tensor.codec == BF16 and is_stored(tensor)
    values = tensor.read(
        simplify_index(band[band < tensor.rows]), span, (BF16 if narrow else F32).dtype
    )
    values = np.ascontiguousarray(values)
    size = _bound(values, codec.largest)
    if not math.isfinite(size):
        raise RefoldError(f"{name}: holds a NaN or an infinity, which {codec.name} cannot store.")
    if importance is None:
        encoded = codec.encode(values, plane_name)
    else:
        band_of_row = band // (tensor.rows // importance.rows)
        encoded = _encode_bands(codec, plane_name, values, importance, band_of_row)
    if size > codec.largest or codec.overflows(encoded, plane_name):
        raise RefoldError(f"{name}: holds values too large for {codec.name}. Choose a wider type.")
    return pick(pick(encoded, 0, where, 0), 1, cols, span.start // across * plane.width)


def _bound(values: Array, enough: float) -> float:
    """Return the largest size of a value, or any bound on it that is well below `enough`."""
    if values.dtype == BF16.dtype:
        if not np.bitwise_or.reduce(bits(values), axis=None) & _TWO_OR_MORE:
            return 2.0
        ends = np.array([values.view(kind).max() for kind in (np.int16, np.uint16)])  # by sign
        return float((ends & 0x7FFF).max().astype(np.uint16).view(BF16.dtype))
    with np.errstate(all="ignore"):
        length = math.sqrt(np.vdot(values, values))  # one pass, where the extremes take two
    return length if 2 * length < enough else float(np.maximum(-values.min(), values.max()))


def _encode_bands(
    codec: BlockCodec, plane_name: str, values: Array, importance: Tensor, band_of_row: Array
) -> Array:
    edges = [0, *(np.flatnonzero(np.diff(band_of_row)) + 1), len(values)]
    weights = importance.read(
        simplify_index(band_of_row[edges[:-1]]), range(importance.cols), F32.dtype
    )
    runs = [
        codec.encode_weighted(values[start:stop], plane_name, np.ascontiguousarray(row))
        for (start, stop), row in zip(pairwise(edges), weights, strict=True)
    ]
    return runs[0] if len(runs) == 1 else np.concatenate(runs)


def _widen_to_blocks(span: range, block: int, extent: int) -> range:
    return range(span.start // block * block, min(-(-span.stop // block) * block, extent))


def _whole_blocks(rows: Index, block: int, extent: int) -> tuple[Index, Index]:
    """Return every row of the blocks that `rows` touches, and where `rows` are among those."""
    if block == 1:
        return rows, range(len(rows))
    wanted = positions(rows)
    band = (np.unique(wanted // block)[:, None] * block + np.arange(block)).ravel()
    band = band[band < extent]
    return simplify_index(band), simplify_index(np.searchsorted(band, wanted))


def _block_numbers(band: Index, block: int) -> Index:
    return band if block == 1 else simplify_index(positions(band)[::block] // block)
