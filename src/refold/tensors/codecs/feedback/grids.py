"""The grid of each type that can be rounded with feedback."""

import math
from collections.abc import Mapping

import numpy as np

from refold.tensors.arrays import cast
from refold.tensors.codec import F32, I32, BlockCodec, Codec
from refold.tensors.codecs import ggml, nearest
from refold.tensors.codecs.feedback.ggml_grids import ggml_grid
from refold.tensors.codecs.feedback.grid import Fields, Grid
from refold.tensors.codecs.feedback.scalar_grid import LEVELS, ScalarGrid
from refold.tensors.codecs.field_streams import pack_fields, split_fields
from refold.tensors.codecs.ggml.mxfp4 import GGML_MXFP4
from refold.tensors.codecs.ggml.types import GgmlCodec
from refold.tensors.codecs.mlx.types import AFFINE, RECORDS, MlxCodec
from refold.tensors.index import Array

_SCALES, _OFFSETS = "scales", "offsets"
_GROUP_OF_A_ROW = 32  # columns that are rounded at once where a whole row has one scale


def grid_of(codec: Codec, cols: int) -> Grid | None:
    """Return None for a type that is only rounded plainly, or whose blocks do not fit the rows."""
    if not isinstance(codec, BlockCodec) or not codec.fits(cols):
        return None
    if isinstance(codec, MlxCodec):
        return _AffineGrid(codec, cols) if codec.form.mode == AFFINE else None
    if isinstance(codec, nearest.Nearest):
        packed = codec.uses_importance and codec.levels.stored == I32
        return _IntegerGrid(codec, cols) if packed else None
    is_ggml = (isinstance(codec, GgmlCodec) and codec.encodable) or codec is GGML_MXFP4
    return ggml_grid(codec, cols) if is_ggml and ggml.type_id(codec) is not None else None


class _AffineGrid(ScalarGrid):
    """MLX's `q2` to `q8`."""

    codec: MlxCodec
    has_offsets = True

    def __init__(self, codec: MlxCodec, cols: int) -> None:
        super().__init__(codec, cols, codec.block(1), codec.block(1))
        self.levels = tuple(map(float, range(2**codec.form.bits)))

    def blank_fields(self, rows: int) -> Fields:
        scales, offsets = np.zeros((2, self.cols // self.group, rows), np.float32)
        return {LEVELS: np.zeros((self.cols, rows), np.uint8), _SCALES: scales, _OFFSETS: offsets}

    def storable(
        self, fields: Fields, number: int, scales: Array, offsets: Array
    ) -> tuple[Fields, Array, Array]:
        scales, offsets = (
            nearest.round_to(each, self.codec.precision) for each in (scales, offsets)
        )
        return {_SCALES: scales, _OFFSETS: offsets}, scales, offsets

    def pack(self, fields: Fields) -> dict[str, Array]:
        codes, scales, offsets = (fields[name].T.ravel() for name in (LEVELS, _SCALES, _OFFSETS))
        rows = fields[LEVELS].shape[1]
        return {RECORDS: self.codec.pack(rows, RECORDS, codes, scales, offsets)}


class _IntegerGrid(ScalarGrid):
    """compressed-tensors' `int4` and `int8`, whose scales are positive."""

    codec: nearest.Nearest

    def __init__(self, codec: nearest.Nearest, cols: int) -> None:
        self._scales_plane, self._width = codec.planes[nearest.SCALES], codec.levels.width
        shared = self._scales_plane.block[1]
        super().__init__(codec, cols, shared or cols, shared or math.gcd(cols, _GROUP_OF_A_ROW))
        self._zero = 2 ** (self._width - 1)
        self.levels = tuple(map(float, range(-self._zero, self._zero)))

    def blank_fields(self, rows: int) -> Fields:
        scales = np.zeros((self.cols // self.block, rows), np.float32)
        return {LEVELS: np.zeros((self.cols, rows), np.int16), _SCALES: scales}

    def start_block(self, fields: Fields, number: int, aim: Array, weights: Array) -> None:
        if self.group < self.block:
            values = np.ascontiguousarray(aim.T)
            scales = self.codec.encode_weighted(values, nearest.SCALES, weights / weights.mean())
            fields[_SCALES][number] = cast(scales, F32.dtype)[:, 0]

    def storable(
        self, fields: Fields, number: int, scales: Array, offsets: Array
    ) -> tuple[Fields, Array, Array]:
        if self.group < self.block:
            return {}, fields[_SCALES], offsets[:1]
        scales = nearest.round_to(scales, self._scales_plane.codec)
        scales[scales == 0] = np.finfo(np.float16).smallest_normal  # loaders divide by them
        return {_SCALES: scales}, scales, offsets

    def pack(self, fields: Fields) -> dict[str, Array]:
        codes = np.ascontiguousarray(fields[LEVELS].T + self._zero, np.uint8)
        words = pack_fields(codes, self._width).view(I32.dtype).reshape(len(codes), -1)
        scales = cast(np.ascontiguousarray(fields[_SCALES].T), self._scales_plane.codec.dtype)
        return {nearest.CODES: words, nearest.SCALES: scales}

    def decode(self, planes: Mapping[str, Array]) -> Array:
        scales = cast(planes[nearest.SCALES], F32.dtype)
        codes = split_fields(planes[nearest.CODES].view(np.uint8), self._width)
        levels = codes.reshape(*scales.shape, self.block).astype(np.float32) - self._zero
        return np.asarray(levels * scales[..., None]).reshape(-1, self.cols)
