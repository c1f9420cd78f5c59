"""MLX's types. Codes are one little-endian stream of bits, and each group of them has a scale.

MLX stores codes, scales and offsets apart. One pass finds all three, so each type has an encoder
of the same name, whose only plane holds a record of them for each group.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from refold.tensors.arrays import bits, cast
from refold.tensors.codec import BF16, F16, F32, U8, BlockCodec, Codec, DType, Plane, Scalar
from refold.tensors.codecs.mxfp4 import MXFP4
from refold.tensors.computed import Computed
from refold.tensors.index import Array, Index, pick
from refold.tensors.sharing import Shared, Sharer
from refold.tensors.tensor import Planes, Tensor

CODES, SCALES, OFFSETS, RECORDS = "blocks", "scales", "biases", "records"
AFFINE = "affine"
WIDTHS, GROUP_SIZES, USUAL_GROUP = (2, 3, 4, 5, 6, 8), (32, 64, 128), 64
PRECISIONS = (BF16, F16, F32)
_AFFINE_ERRORS = {2: 0.6, 3: 0.28, 4: 0.14, 5: 0.07, 6: 0.036, 8: 0.014}
_AFFINE_NAME = re.compile(r"q([234568])(?:g(32|64|128))?(?:_f16|_f32)?")


@dataclass(frozen=True)
class Form:
    """A type as an MLX config states it. Without a group size, the job's is meant."""

    bits: int
    group_size: int | None
    mode: str = AFFINE

    def settings(self) -> dict[str, object]:
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}


FLOAT_FORMS = {
    "mxfp4": Form(4, 32, "mxfp4"),
    "nvfp4": Form(4, 16, "nvfp4"),
    "mxfp8": Form(8, 32, "mxfp8"),
}
_FLOAT_NAMES = {"mxfp4": MXFP4.name, "nvfp4": "MLX_NVFP4", "mxfp8": "MXFP8"}
_FLOAT_ERRORS = {"mxfp4": MXFP4.error, "nvfp4": 0.2, "mxfp8": 0.1}


def form_named(name: str) -> Form | None:
    """Return the form that is called `q4`, `q4g32` or `mxfp8`, or that a type of this name has."""
    if match := _AFFINE_NAME.fullmatch(name.lower()):
        return Form(int(match[1]), int(match[2]) if match[2] else None)
    return FLOAT_FORMS.get(name.lower().removeprefix("mlx_"))


@dataclass(frozen=True, eq=False)
class MlxCodec(BlockCodec):
    """`precision` is the float type of the model, in which MLX keeps or works out scales."""

    form: Form
    precision: Scalar

    @property
    def uses_importance(self) -> bool:
        return self.form.mode == AFFINE

    def exact_in(self, other: Codec) -> bool:
        return (self.form.mode != AFFINE and other == BF16) or super().exact_in(other)

    def unpacked(self, planes: Mapping[str, Array]) -> tuple[Array, Mapping[str, Array]]:
        """Return a byte for each code, in a row for each group, and the planes apart."""
        from refold.tensors.codecs.field_streams import split_fields

        if RECORDS in planes:
            names = _record(self).names or ()
            planes = {name: _field(self, planes[RECORDS], name) for name in names}
        codes = split_fields(planes[CODES].reshape(1, -1), self.form.bits)
        return codes.reshape(-1, self.block(1)), planes

    def decode(self, planes: Mapping[str, Array], shape: tuple[int, int], dtype: DType) -> Array:
        from refold.tensors.codecs.mlx import arrays

        codes, planes = self.unpacked(planes)
        if self.form.mode == AFFINE:
            values = arrays.affine_values(codes, planes[SCALES], planes[OFFSETS])
        else:
            values = arrays.float_values(codes, planes[SCALES], self.form.mode)
        return values.reshape(shape)

    def encode(self, values: Array, plane: str) -> Array:
        from refold.tensors.codecs.mlx import arrays

        groups, form = values.reshape(-1, self.block(1)), self.form
        if form.mode == AFFINE:
            return self.pack(len(values), plane, *arrays.round_affine(groups, form.bits))
        fields = arrays.round_floats(groups, form.mode, self.precision)
        return self.pack(len(values), plane, *fields)

    def encode_weighted(self, values: Array, plane: str, importance: Array) -> Array:
        from refold.tensors.codecs.mlx.arrays import search_affine

        fields = search_affine(values, importance, self.form.bits, self.block(1), self.precision)
        return self.pack(len(values), plane, *fields)

    @property
    def largest(self) -> float:
        if self.form.mode == "nvfp4":  # MLX gives it no second scale for the whole matrix
            return 6 * 448
        return 32752 if self.precision == F16 else 1e38

    def pack(self, rows: int, plane: str, codes: Array, *numbers: Array) -> Array:
        """Return a plane, from a byte for each code and the scales and offsets of the groups."""
        from refold.tensors.codecs.field_streams import pack_fields

        kind = _record(self)
        records = np.empty(len(numbers[0]), kind)
        records[CODES] = pack_fields(codes, self.form.bits).view(kind[CODES])
        for name, column in zip((SCALES, OFFSETS), numbers, strict=False):
            records[name] = bits(cast(column, _number_type(self.form, self.precision).dtype))
        whole = records.view(np.uint8).reshape(rows, -1)
        return whole if plane == RECORDS else _field(self, whole, plane)


def _number_type(form: Form, precision: Scalar) -> Scalar:
    return precision if form.mode == AFFINE else U8


@cache
def stored_type(form: Form, precision: Scalar) -> MlxCodec:
    """Return the type with its planes as MLX stores them."""
    assert form.group_size
    block, number = (1, form.group_size), _number_type(form, precision)
    planes = {CODES: Plane(U8, block, form.group_size * form.bits // 8)}
    planes[SCALES] = Plane(number, block)
    if form.mode != AFFINE:
        return MlxCodec(_FLOAT_NAMES[form.mode], _FLOAT_ERRORS[form.mode], planes, form, precision)
    name = f"Q{form.bits}G{form.group_size}" + ("" if precision == BF16 else f"_{precision.name}")
    planes[OFFSETS] = planes[SCALES]
    return MlxCodec(name, _AFFINE_ERRORS[form.bits], planes, form, precision)


def encoder(form: Form, precision: Scalar) -> MlxCodec:
    """Return the same type with all its planes in one."""
    stored = stored_type(form, precision)
    plane = Plane(U8, stored.planes[CODES].block, _record(stored).itemsize)
    return MlxCodec(stored.name, stored.error, {RECORDS: plane}, form, precision)


def precision_of(codec: Codec) -> Scalar | None:
    """Return the same type, if MLX can keep scales in it."""
    return next((precision for precision in PRECISIONS if precision == codec), None)


def form_of(codec: Codec) -> Form | None:
    """Return the form of a type that MLX stores as it is."""
    if isinstance(codec, MlxCodec):
        return codec.form
    return FLOAT_FORMS["mxfp4"] if codec is MXFP4 else None


def stored_planes(tensor: Tensor) -> Planes:
    """Return the planes of a tensor in one of these types, as MLX stores them."""
    planes, codec = tensor.planes(), tensor.codec
    assert planes
    if RECORDS not in planes or not isinstance(codec, MlxCodec):
        return planes
    records, apart = Shared(planes[RECORDS]), stored_type(codec.form, codec.precision).planes
    fields: Planes = {}
    for name, plane in apart.items():
        shape = plane.shape(tensor.rows, tensor.cols)
        field = _Field(shape, plane.codec, partial(_read_field, codec, records, name))
        fields[name] = Sharer(field, records)
    return fields


class _Field(Computed):
    """It is read in one piece, so that all the fields of a tile ask for the same records."""

    __slots__ = ()

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        return cast(self.compute(rows, cols, dtype), dtype)


def _read_field(
    codec: MlxCodec, records: Tensor, name: str, rows: Index, cols: Index, dtype: DType
) -> Array:
    return pick(_field(codec, records.read(rows, range(records.cols), U8.dtype), name), 1, cols, 0)


def _record(codec: MlxCodec) -> np.dtype[np.void]:
    planes = stored_type(codec.form, codec.precision).planes
    number = f"u{planes[SCALES].codec.dtype.itemsize}"
    return np.dtype([(n, f"V{p.width}" if n == CODES else number) for n, p in planes.items()])


def _field(codec: MlxCodec, records: Array, name: str) -> Array:
    dtype = stored_type(codec.form, codec.precision).planes[name].codec.dtype
    return np.ascontiguousarray(np.ascontiguousarray(records).view(_record(codec))[name]).view(
        dtype
    )
