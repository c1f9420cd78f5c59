"""What every quantized release comes down to: `(level of a code - zero point) * scale`."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from refold.basics.errors import RefoldError
from refold.tensors.arrays import bits, cast
from refold.tensors.codec import BF16, F16, F32, I64, BlockCodec, Codec, DType
from refold.tensors.computed import Cast
from refold.tensors.index import Array, Index, cover, positions, simplify_index
from refold.tensors.tensor import Planes, Shape, Tensor

Block = tuple[int, int]  # the rows and columns that share a scale
_SHORT_STRETCH = 15  # below this many columns to a scale, looking each one up is faster

# By width. Calibrated rounding trades error in the weights for less in the outputs, hence the room.
_INTEGER_ERRORS = {1: 0.9, 2: 0.8, 3: 0.45, 4: 0.25, 5: 0.14, 6: 0.08, 7: 0.05, 8: 0.04}


@cache
def integer_codec(prefix: str, width: int) -> Codec:
    return Codec(f"{prefix}{width}", _INTEGER_ERRORS[width])


def grid(shape: Shape, block: Block) -> Shape:
    """Return the shape of the scales. Blocks at the edges of each matrix are cut short."""
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


@dataclass(frozen=True, slots=True)
class Scaling:
    """`scales` and `zeros` have the shape of the grid."""

    block: Block
    scales: Tensor
    zeros: Tensor | None = None
    groups: Tensor | None = None  # each column's column of scales, if they are not in order
    levels: Tensor | None = None  # what the codes stand for, if not the value of their own type
    factor: float = 1.0  # applied last


class Scaled(Tensor):
    """`codes` has one byte for each weight. `name` is for errors."""

    __slots__ = ("codes", "name", "scaling")

    def __init__(self, name: str, codec: Codec, codes: Tensor, scaling: Scaling) -> None:
        super().__init__(codes.shape, codec)
        self.name, self.codes, self.scaling = name, codes, scaling

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        scaling, height = self.scaling, self.shape[-2]
        matrices, lines = np.divmod(positions(rows), height)
        down = scaling.block[0]
        needed, bands = np.unique(
            matrices * -(-height // down) + lines // down, return_inverse=True
        )
        groups = self._groups(cols)
        where = simplify_index(needed), cover(groups)
        values = scaled_values(
            self.codes.read(rows, cols, self.codes.codec.value_type),
            scaling.scales.read(*where, F32.dtype),
            bands,
            groups - where[1].start,
            dtype,
            zeros=scaling.zeros.read(*where, F32.dtype) if scaling.zeros else None,
            levels=scaling.levels.array(F32.dtype) if scaling.levels else None,
            factor=scaling.factor,
        )
        return cast(values, dtype)

    def _groups(self, cols: Index) -> Array:
        if self.scaling.groups is None:
            return positions(cols) // self.scaling.block[1]
        groups: Array = self.scaling.groups.read(range(1), cols, I64.dtype)[0]
        if groups.min() < 0 or groups.max() >= self.scaling.scales.cols:
            raise RefoldError(
                f"{self.name}: damaged. Its g_idx names a group outside the "
                f"{self.scaling.scales.cols} that have scales."
            )
        return groups

    def planes(self) -> Planes | None:
        """Return the packed codes and scales, or None if a block would span two experts."""
        scaling, height = self.scaling, self.shape[-2]
        whole = self.rows == height or height % scaling.block[0] == 0
        if not isinstance(self.codec, BlockCodec) or not whole or scaling.zeros or scaling.groups:
            return None
        return {"codes": self.codes, "scales": Cast(scaling.scales, F32, self.name)}

    @property
    def column_major(self) -> bool:
        return self.codes.column_major


@cache
def _own_levels(dtype: DType) -> Array:
    return cast(np.arange(256, dtype=np.uint8).view(dtype), F32.dtype)


def scaled_values(
    codes: Array,
    scales: Array,
    bands: Array,
    groups: Array,
    dtype: DType,
    *,
    zeros: Array | None = None,
    levels: Array | None = None,
    factor: float = 1.0,
) -> Array:
    """Return the values, worked out in float32 and rounded once if `dtype` is a 16-bit float.

    The scale of `codes[i, j]` is `scales[bands[i], groups[j]]`.
    """
    from refold.tensors.codecs.scaled_kernels import scale_codes

    out = np.empty(codes.shape, dtype if dtype in (BF16.dtype, F16.dtype) else F32.dtype)
    edges = np.concatenate([[0], np.flatnonzero(np.diff(groups)) + 1, [len(groups)]])
    if levels is None and codes.dtype.kind not in "iu":
        levels = _own_levels(codes.dtype)
    scale_codes(
        np.ascontiguousarray(codes if levels is None else bits(codes)),
        levels,
        np.ascontiguousarray(scales),
        None if zeros is None else np.ascontiguousarray(zeros),
        bands,
        groups.astype(np.int32),
        edges if (len(edges) - 1) * _SHORT_STRETCH <= len(groups) else None,
        float(factor),
        out,
    )
    return out
