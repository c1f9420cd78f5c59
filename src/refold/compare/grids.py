"""A tile of a quantized tensor as codes and scales, with the rule by which its codes are chosen."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from refold.tensors import ops
from refold.tensors.arrays import bits
from refold.tensors.codec import BF16, F16, F32, BlockCodec, Codec
from refold.tensors.codecs.bit_fields import BitFields
from refold.tensors.codecs.fp8 import BLOCK_FP8, SIDE
from refold.tensors.codecs.ggml.formats import DESCRIBED, format_of
from refold.tensors.codecs.ggml.meanings import Integers, SignedBytes
from refold.tensors.codecs.ggml.types import BLOCKS, GgmlCodec
from refold.tensors.codecs.mlc_groups import SCALES, WORDS, GroupCodec
from refold.tensors.codecs.mlx.types import AFFINE, OFFSETS, MlxCodec
from refold.tensors.codecs.mxfp4 import MXFP4
from refold.tensors.codecs.scaled import Scaled
from refold.tensors.computed import Replicated
from refold.tensors.index import Array, Index, compose, positions, simplify_index
from refold.tensors.tensor import Tensor
from refold.tensors.views import ROWS, Reshaped, Take

# With an importance matrix, or with quantized scales, these fit the scale after the codes.
_REFITTING = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "NF4", "BNB_FP4")
_NEVER_NEAREST = ("GPTQ", "AWQ")
_HALF_UNDERFLOW = 2.0**-25
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True)
class Grid:
    """The levels of a type. A value is `level * scale + offset`."""

    levels: Array  # for each byte of a code; NaN where no quantizer gives that code
    scale_error: float  # relative: codes may have been chosen before the scale was rounded
    scale_underflow: float = 0.0  # the same, as an amount for each unit of a level
    symmetric: bool = False  # whether a quantizer may leave out the lowest level

    @cached_property
    def bounds(self) -> Array:
        """Three rows: each code's level, and the least and the most that are nearest to it."""
        ordered = np.unique(self.levels[np.isfinite(self.levels)])
        edges = np.concatenate([[-np.inf], (ordered[1:] + ordered[:-1]) / 2, [np.inf]])
        place = np.searchsorted(ordered, self.levels).clip(0, len(ordered) - 1)
        least = np.where(self.symmetric & (place == 1), -np.inf, edges[place])
        return np.array([self.levels, least, edges[place + 1]], np.float32)

    @cached_property
    def ends(self) -> tuple[float, float]:
        return float(np.nanmin(self.levels)), float(np.nanmax(self.levels))


@dataclass(frozen=True)
class Coded:
    grid: Grid
    codes: Array  # a byte for each value
    group: int  # columns that share a scale; a row's last group may be short
    scales: Array  # rows by groups
    offsets: Array | None = None


def refits_scales(codec: Codec) -> bool:
    """Return whether right codes may be nearest for another scale than the stored one."""
    return codec.name in _REFITTING


def compensated_beyond(codec: Codec) -> float:
    """Return the share of other codes than the nearest that shows a quantizer such as GPTQ.

    The quantizers of ggml, MLC and bitsandbytes always round, so their types have 1.
    """
    if codec.name.startswith("FP8"):  # small values have small steps, which any change crosses
        return 0.15
    learned = isinstance(codec, MlxCodec) and codec.form.mode == AFFINE  # mlx-lm has GPTQ and DWQ
    return 0.01 if learned or codec.name.startswith(("INT", "NVFP4")) else 1.0


def coded_tile(tensor: Tensor, rows: range, cols: range) -> Coded | None:
    """Return None for vector codebooks, for GPTQ, and for a tile that cuts across groups."""
    codec = tensor.codec
    if codec.name.startswith(_NEVER_NEAREST):
        return None
    if coded := _of_scaled(tensor, rows, cols):
        return coded
    if not isinstance(codec, BlockCodec):
        return None
    if isinstance(codec, GgmlCodec):
        grid = ggml_grid(codec.name)
        planes = planes_of(tensor, rows, cols) if grid else None
        return _of_ggml(codec, grid, planes[BLOCKS]) if planes and grid else None
    if isinstance(codec, MlxCodec):
        planes = planes_of(tensor, rows, cols)
        return _of_mlx(codec, planes, len(rows)) if planes else None
    if codec == BLOCK_FP8:
        return _of_block_fp8(tensor, rows, cols)
    if codec == MXFP4 and (planes := planes_of(tensor, rows, cols)):
        scales = np.ldexp(np.float32(1), planes["scales"].astype(np.int32) - 127)
        return Coded(_mxfp4_grid(), _fields(planes["blocks"], 4, 2), codec.block(1), scales)
    if isinstance(codec, GroupCodec) and (planes := planes_of(tensor, rows, cols)):
        codes = _fields(planes[WORDS], codec.code_bits, 32 // codec.code_bits)[:, : len(cols)]
        scales = planes[SCALES].astype(np.float32)
        return Coded(_mlc_grid(codec.zero_code), codes, codec.block(1), scales)
    return None


def planes_of(tensor: Tensor, rows: range, cols: range) -> Mapping[str, Array] | None:
    """Return what a tile stores, unless it cuts across blocks."""
    planes = ops.take(ops.take(ops.matrix(tensor), 0, rows), 1, cols).planes()
    if planes is None:
        return None
    return {
        name: np.ascontiguousarray(t.read(range(t.rows), range(t.cols), t.codec.value_type))
        for name, t in planes.items()
    }


def _fields(words: Array, width: int, count: int) -> Array:
    """Return the `count` fields of each word, lowest first."""
    fields = np.empty((*words.shape, count), np.uint8)
    for number in range(count):
        fields[..., number] = words >> width * number & (1 << width) - 1
    return fields.reshape(len(words), -1)


def _by_code(codes: Array, levels: Array) -> Array:
    table = np.full(256, np.nan, np.float32)
    table[np.asarray(codes).astype(np.uint8)] = levels
    return table


@cache
def ggml_grid(name: str) -> Grid | None:
    if name not in DESCRIBED:
        return None
    form = format_of(name)
    meaning = form.fields["codes"].meaning
    if form.codebook:
        if form.codebook.entries.shape[1] > 1:
            return None
        levels = form.codebook.entries[:, 0]
        codes = np.arange(len(levels))
    elif isinstance(meaning, Integers):
        codes = levels = np.arange(meaning.low, meaning.high + 1)
    elif isinstance(meaning, SignedBytes):
        codes = levels = np.arange(-127, 128)
    else:
        codes = levels = np.array([-1, 1] if name == "Q1_0" else [-1, 0, 1])
    # K types choose their codes for the stored scales. IQ4_XS has sub-scales of up to 32.
    underflow = 0.0 if name.endswith("_K") else _HALF_UNDERFLOW * (32 if name == "IQ4_XS" else 1)
    return Grid(_by_code(codes, levels), F16.error, underflow)


def _of_ggml(codec: GgmlCodec, grid: Grid, stored: Array) -> Coded:
    form, rows = format_of(codec.name), len(stored)
    with np.errstate(invalid="ignore"):  # a scale may be infinite, and a sub-scale 0
        fields = {key: f.read(stored.reshape(-1, form.size)) for key, f in form.fields.items()}
        scales, offsets = (
            (fields[key] * fields[f"sub{key}"] if f"sub{key}" in fields else fields[key])
            .astype(np.float32, copy=False)
            .reshape(rows, -1)
            if key in fields
            else None
            for key in ("scales", "offsets")
        )
    assert scales is not None
    codes = np.ascontiguousarray(bits(fields["codes"])).reshape(rows, -1)
    return Coded(grid, codes, codes.shape[1] // scales.shape[1], scales, offsets)


@cache
def _mxfp4_grid() -> Grid:
    return Grid(_by_code(np.arange(16), np.outer([1, -1], _E2M1).ravel()), 0.0)


def _of_mlx(codec: MlxCodec, planes: Mapping[str, Array], rows: int) -> Coded:
    from refold.tensors.codecs.mlx.arrays import levels_of, scale_values

    (codes, planes), mode = codec.unpacked(planes), codec.form.mode
    if mode != AFFINE:
        grid = Grid(_by_code(np.arange(2**codec.form.bits), levels_of(mode)), 0.0)
        scales = scale_values(planes["scales"], mode).reshape(rows, -1)
        return Coded(grid, codes.reshape(rows, -1), codec.block(1), scales)
    levels, underflow = np.arange(2**codec.form.bits), _HALF_UNDERFLOW * (codec.precision == F16)
    grid = Grid(_by_code(levels, levels), codec.precision.error, underflow)
    scales, offsets = (planes[name].astype(np.float32) for name in ("scales", OFFSETS))
    return Coded(grid, codes.reshape(rows, -1), codec.block(1), scales, offsets)


@cache
def _mlc_grid(zero_code: int) -> Grid:
    """MLC divides and adds in float16, which moves a level about as much as a BF16 scale does."""
    codes = np.arange(2 * zero_code + 1)
    return Grid(_by_code(codes, codes - zero_code), BF16.error, _HALF_UNDERFLOW)


def _own_levels(codes: Codec) -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=np.uint8).view(codes.value_type).astype(np.float32)


def _of_block_fp8(tensor: Tensor, rows: range, cols: range) -> Coded | None:
    planes = tensor.planes()
    if planes is None or cols.start % SIDE:
        return None
    groups = range(cols.start // SIDE, -(-cols.stop // SIDE))
    scales = _rows_of(planes["scales"], positions(rows) // SIDE, groups)
    codes = planes["codes"]
    grid = Grid(_own_levels(codes.codec), BF16.error)
    return Coded(grid, bits(codes.read(rows, cols, codes.codec.value_type)), SIDE, scales)


def _rows_of(tensor: Tensor, rows: Array, cols: range) -> Array:
    needed, where = np.unique(rows, return_inverse=True)
    return np.asarray(tensor.read(simplify_index(needed), cols, F32.dtype)[where])


def _of_scaled(tensor: Tensor, rows: Index, cols: range) -> Coded | None:
    """Return a release's tensor, or rows of one."""
    if isinstance(tensor, Take) and tensor.axis == ROWS:
        return _of_scaled(tensor.base, compose(tensor.index, rows), cols)
    if isinstance(tensor, Reshaped) and tensor.cols == tensor.base.cols:
        return _of_scaled(tensor.base, rows, cols)
    if isinstance(tensor, Replicated):
        return _of_scaled(tensor.copies[0], rows, cols)
    if not isinstance(tensor, Scaled) or tensor.scaling.groups:
        return None
    scaling, stored, height = tensor.scaling, tensor.codes, tensor.shape[-2]
    down, group = scaling.block[0], min(scaling.block[1], tensor.cols)
    if cols.start % group:
        return None
    matrices, lines = np.divmod(positions(rows), height)
    bands = matrices * -(-height // down) + lines // down
    groups = range(cols.start // group, -(-cols.stop // group))
    scales = _rows_of(scaling.scales, bands, groups) * np.float32(scaling.factor)
    offsets = -_rows_of(scaling.zeros, bands, groups) * scales if scaling.zeros else None
    levels = scaling.levels.array(F32.dtype) if scaling.levels else _own_levels(stored.codec)
    levels = levels[: 2**stored.width] if isinstance(stored, BitFields) else levels
    symmetric = not scaling.levels and stored.codec.value_type.kind in "iu"
    # A library divides by the scale in the model's type, and may round the scale afterwards.
    grid = Grid(_by_code(np.arange(len(levels)), levels), 2 * BF16.error, symmetric=symmetric)
    return Coded(
        grid, bits(stored.read(rows, cols, stored.codec.value_type)), group, scales, offsets
    )
