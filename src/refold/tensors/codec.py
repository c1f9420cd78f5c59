"""What a storage type is: a NumPy scalar type, or blocks of codes and scales."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from refold.basics.errors import RefoldError
from refold.tensors.index import Array

DType = np.dtype[Any]
WHOLE = 0  # a block that spans its axis


@dataclass(frozen=True, eq=False)
class Codec:
    """`error` bounds the relative RMS error of storing typical weights in this type.

    A name stands for one scalar type, or one quantized type. The base class suits a type that is
    only ever decoded, by a tensor that knows how.
    """

    name: str
    error: float

    def __eq__(self, other: object) -> bool:
        same_name = isinstance(other, Codec) and self.name == other.name
        return same_name and isinstance(self, Scalar) == isinstance(other, Scalar)

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def quantized(self) -> bool:
        return True

    @property
    def value_type(self) -> DType:
        """The NumPy type that holds decoded values."""
        return np.dtype(np.float32)

    @property
    def uses_importance(self) -> bool:
        """Whether encoding can favour the columns that an importance matrix marks."""
        return False

    @property
    def needs_importance(self) -> bool:
        """Whether there is no encoding without an importance matrix."""
        return False

    @property
    def value_bits(self) -> int:
        """The size of one value of `value_type` in a file."""
        return 8 * self.value_type.itemsize

    def exact_in(self, other: Codec) -> bool:
        """Return whether the float type `other` holds every value of this one."""
        return other in (self, F64) or (other == F32 and self != F64)


@dataclass(frozen=True, eq=False)
class Scalar(Codec):
    dtype: DType

    @property
    def quantized(self) -> bool:
        return False

    @property
    def value_type(self) -> DType:
        return self.dtype


@dataclass(frozen=True)
class Plane:
    """One array of a block codec: `width` elements for each `block` of rows by columns."""

    codec: Scalar
    block: tuple[int, int]
    width: int = 1

    def shape(self, rows: int, cols: int) -> tuple[int, int]:
        down, across = self.block
        return (
            -(-rows // down) if down else 1,
            (-(-cols // across) if across else 1) * self.width,
        )


@dataclass(frozen=True, eq=False)
class BlockCodec(Codec):
    """Values kept in planes (codes, scales) that can be cut and joined without decoding."""

    planes: Mapping[str, Plane]

    def block(self, axis: int) -> int:
        """Return the least step along `axis` that cuts no block of any plane."""
        return math.lcm(*(plane.block[axis] or 1 for plane in self.planes.values()))

    def decode(self, planes: Mapping[str, Array], shape: tuple[int, int], dtype: DType) -> Array:
        """Return the values of whole blocks, in `dtype` if that is faster, else in float32."""
        raise NotImplementedError

    def decode_transposed(self, planes: Mapping[str, Array], first: int, out: Array) -> None:
        """Fill each row of `out` with a column of the values, from column `first` on."""
        raise NotImplementedError

    def transposes_into(self, dtype: DType) -> bool:
        """Return whether `decode_transposed` gives this type, by turning the codes alone."""
        return False

    def encode(self, values: Array, plane: str) -> Array:
        """Return one plane for whole blocks of finite, contiguous float32 values."""
        raise RefoldError(f"refold reads {self.name} but cannot write it.")

    @property
    def encodes_bf16(self) -> bool:
        """Whether both ways of encoding also take bfloat16, which spares a copy twice as large."""
        return False

    def encode_weighted(self, values: Array, plane: str, importance: Array) -> Array:
        """Encode whole rows, with a float32 importance for each column."""
        raise NotImplementedError

    @property
    def largest(self) -> float:
        """A size beyond which no value can be stored, and `overflows` may not notice."""
        return math.inf

    def overflows(self, encoded: Array, plane: str) -> int:
        """Return how many scales in a plane that `encode` gave are not finite."""
        floats = self.planes[plane].codec in FLOATS
        return int(np.count_nonzero(~np.isfinite(encoded))) if floats else 0

    def fits(self, cols: int) -> bool:
        """Return whether rows of this length can be encoded."""
        return cols % self.block(1) == 0


def _scalar(name: str, dtype: Any, mantissa_bits: int | None = None) -> Scalar:
    error = 0.0 if mantissa_bits is None else 2.0 ** -(mantissa_bits + 1)
    return Scalar(name, error, np.dtype(dtype))


F64 = _scalar("F64", np.float64, 52)
F32 = _scalar("F32", np.float32, 23)
F16 = _scalar("F16", np.float16, 10)
BF16 = _scalar("BF16", ml_dtypes.bfloat16, 7)
F8_E4M3 = _scalar("F8_E4M3", ml_dtypes.float8_e4m3fn, 3)
F8_E5M2 = _scalar("F8_E5M2", ml_dtypes.float8_e5m2, 2)
F8_E8M0 = _scalar("F8_E8M0", ml_dtypes.float8_e8m0fnu, 0)
I64, I32 = _scalar("I64", np.int64), _scalar("I32", np.int32)
I16, I8 = _scalar("I16", np.int16), _scalar("I8", np.int8)
U64, U32 = _scalar("U64", np.uint64), _scalar("U32", np.uint32)
U16, U8 = _scalar("U16", np.uint16), _scalar("U8", np.uint8)
BOOL = _scalar("BOOL", np.bool_)

E2M1_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
FLOATS = (BF16, F16, F32, F64)  # the types that hold weights without a scale
SCALARS = {  # by their safetensors names
    codec.name: codec
    for codec in (
        *FLOATS,
        *(F8_E4M3, F8_E5M2, F8_E8M0, I64, I32, I16, I8, U64, U32, U16, U8, BOOL),
        _scalar("F8_E4M3FNUZ", ml_dtypes.float8_e4m3fnuz, 3),
        _scalar("F8_E5M2FNUZ", ml_dtypes.float8_e5m2fnuz, 2),
        _scalar("C64", np.complex64, 23),
    )
}
_BY_DTYPE = {codec.dtype: codec for codec in SCALARS.values()}


def scalar_of(dtype: DType) -> Scalar:
    return _BY_DTYPE[dtype]


def float_named(name: object) -> Scalar | None:
    """Return the float type called `bf16`, `bfloat16` or `torch.bfloat16`, and so on."""
    text = str(name).lower().removeprefix("torch.").replace("fp", "f")
    return next((codec for codec in FLOATS if text in (codec.name.lower(), codec.dtype.name)), None)


def common_codec(codecs: Iterable[Codec]) -> Codec:
    """Return the type of a tensor joined from parts of these types."""
    distinct = list(dict.fromkeys(codecs))
    if len(distinct) == 1:
        return distinct[0]
    if all(codec in FLOATS for codec in distinct):
        return F64 if F64 in distinct else F32
    names = "+".join(codec.name for codec in distinct)
    return Codec(names, max(codec.error for codec in distinct))
