"""The codec of each ggml type, by its id or its name."""

from collections.abc import Mapping

import numpy as np

from refold.basics.errors import RefoldError, listed
from refold.tensors.codec import (
    BF16,
    F8_E4M3,
    F16,
    F32,
    F64,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    U8,
    BlockCodec,
    Codec,
    DType,
    Plane,
)
from refold.tensors.codecs.ggml.block_types import BLOCK_TYPES
from refold.tensors.codecs.ggml.encoders import (
    ENCODABLE,
    NEED_IMPORTANCE,
    USE_IMPORTANCE,
    count_overflows,
    encode_blocks,
)
from refold.tensors.codecs.mxfp4 import BLOCK, MXFP4
from refold.tensors.index import Array

BLOCKS = "blocks"
_E4M3_VALUES = np.arange(256, dtype=np.uint8).view(F8_E4M3.dtype)


class GgmlCodec(BlockCodec):
    """A type whose one plane is ggml's blocks, byte for byte."""

    def decode(self, planes: Mapping[str, Array], shape: tuple[int, int], dtype: DType) -> Array:
        from refold.tensors.codecs.ggml.decoding import decode_blocks

        blocks = planes[BLOCKS].reshape(-1, self.planes[BLOCKS].width)
        return decode_blocks(self.name, blocks, dtype).reshape(shape)

    def encode(self, values: Array, plane: str) -> Array:
        return encode_blocks(self.name, values) if self.encodable else super().encode(values, plane)

    def encode_weighted(self, values: Array, plane: str, importance: Array) -> Array:
        return encode_blocks(self.name, values, importance)

    @property
    def encodes_bf16(self) -> bool:
        return True

    def overflows(self, encoded: Array, plane: str) -> int:
        return count_overflows(self.name, encoded)

    @property
    def largest(self) -> float:
        return 2.0**29  # a float16 scale times at most 2**12; far beyond, the searches overflow

    @property
    def encodable(self) -> bool:
        return self.name in ENCODABLE

    @property
    def uses_importance(self) -> bool:
        return self.name in USE_IMPORTANCE

    @property
    def needs_importance(self) -> bool:
        return self.name in NEED_IMPORTANCE


class _Fp8(GgmlCodec):
    """Blocks of one value. Unlike the scalar type of this name, it counts as quantized weights."""

    def exact_in(self, other: Codec) -> bool:
        return other in (self, *FLOATS)

    def decode(self, planes: Mapping[str, Array], shape: tuple[int, int], dtype: DType) -> Array:
        return _E4M3_VALUES.astype(dtype).take(planes[BLOCKS])


def _build_codec(name: str) -> BlockCodec:
    kind, block = _Fp8 if name == F8_E4M3.name else GgmlCodec, BLOCK_TYPES[name]
    planes = {BLOCKS: Plane(U8, (1, block.values), block.size)}
    return MXFP4 if name == MXFP4.name else kind(name, block.error, planes)


_SCALARS = {0: F32, 1: F16, 24: I8, 25: I16, 26: I32, 27: I64, 28: F64, 30: BF16}
_BLOCK_CODECS = {block.id: _build_codec(name) for name, block in BLOCK_TYPES.items()}
_BY_ID: dict[int, Codec] = dict(sorted({**_SCALARS, **_BLOCK_CODECS}.items()))
_IDS = {codec: number for number, codec in _BY_ID.items()}
BY_NAME = {codec.name: codec for codec in _BY_ID.values()}
GGML_FP8 = BY_NAME[F8_E4M3.name]


def codec_of(type_id: int) -> Codec:
    if type_id not in _BY_ID:
        raise RefoldError(
            f"ggml type {type_id} is not one that refold knows. It may be newer, or withdrawn."
        )
    return _BY_ID[type_id]


def type_id(codec: Codec) -> int | None:
    """Return the type's id, or None if ggml has no such type."""
    return _IDS.get(codec)


def codec_named(name: str) -> Codec:
    """Return the type of this name, in any letter case."""
    if name.upper() not in BY_NAME:
        raise RefoldError(f"{name:.60} is not a ggml type. Those are {listed(BY_NAME, 40)}.")
    return BY_NAME[name.upper()]


def block_size(codec: Codec) -> tuple[int, int]:
    """Return the values and the bytes of one block, as ggml stores it."""
    if codec == MXFP4:
        return BLOCK, 1 + BLOCK // 2
    if isinstance(codec, GgmlCodec):
        return codec.block(1), codec.planes[BLOCKS].width
    return 1, codec.value_type.itemsize
