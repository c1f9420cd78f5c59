"""Each ggml type's id, name and size."""

from collections.abc import Mapping

from refold.basics.errors import RefoldError, listed
from refold.tensors.codec import (
    BF16,
    F16,
    F32,
    F64,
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


def _blocks(name: str, values: int, size: int, error: float) -> GgmlCodec:
    return GgmlCodec(name, error, {BLOCKS: Plane(U8, (1, values), size)})


# Each error is about 1.3 times the worst that ggml's encoder gives on a matrix of SmolLM2, and less
# where that would near 1, the error of zeros. Q8_1 and Q8_K are for activations: we only copy them.
_BY_ID: dict[int, Codec] = {
    0: F32,
    1: F16,
    2: _blocks("Q4_0", 32, 18, error=0.14),
    3: _blocks("Q4_1", 32, 20, error=0.12),
    6: _blocks("Q5_0", 32, 22, error=0.07),
    7: _blocks("Q5_1", 32, 24, error=0.06),
    8: _blocks("Q8_0", 32, 34, error=0.009),
    9: _blocks("Q8_1", 32, 36, error=0.009),
    10: _blocks("Q2_K", 256, 84, error=0.44),
    11: _blocks("Q3_K", 256, 110, error=0.23),
    12: _blocks("Q4_K", 256, 144, error=0.11),
    13: _blocks("Q5_K", 256, 176, error=0.055),
    14: _blocks("Q6_K", 256, 210, error=0.028),
    15: _blocks("Q8_K", 256, 292, error=0.015),
    16: _blocks("IQ2_XXS", 256, 66, error=0.52),
    17: _blocks("IQ2_XS", 256, 74, error=0.45),
    18: _blocks("IQ3_XXS", 256, 98, error=0.32),
    19: _blocks("IQ1_S", 256, 50, error=0.7),
    20: _blocks("IQ4_NL", 32, 18, error=0.12),
    21: _blocks("IQ3_S", 256, 110, error=0.26),
    22: _blocks("IQ2_S", 256, 82, error=0.42),
    23: _blocks("IQ4_XS", 256, 136, error=0.12),
    24: I8,
    25: I16,
    26: I32,
    27: I64,
    28: F64,
    29: _blocks("IQ1_M", 256, 56, error=0.65),
    30: BF16,
    34: _blocks("TQ1_0", 256, 54, error=0.95),
    35: _blocks("TQ2_0", 256, 66, error=0.95),
    39: MXFP4,
    40: _blocks("NVFP4", 64, 36, error=0.14),
    41: _blocks("Q1_0", 128, 18, error=0.85),
}
_IDS = {codec: number for number, codec in _BY_ID.items()}
BY_NAME = {codec.name: codec for codec in _BY_ID.values()}


def codec_of(type_id: int) -> Codec:
    if type_id not in _BY_ID:
        raise RefoldError(
            f"ggml type {type_id} is not one that refold knows. It may be newer, or withdrawn."
        )
    return _BY_ID[type_id]


def type_id(codec: Codec) -> int | None:
    """None if ggml has no such type."""
    return _IDS.get(codec)


def codec_named(name: str) -> Codec:
    """In any letter case."""
    if name.upper() not in BY_NAME:
        raise RefoldError(f"{name:.60} is not a ggml type. Those are {listed(BY_NAME, 40)}.")
    return BY_NAME[name.upper()]


def block_size(codec: Codec) -> tuple[int, int]:
    """The values and the bytes of one block, as ggml stores it."""
    if codec == MXFP4:
        return BLOCK, 1 + BLOCK // 2
    if isinstance(codec, GgmlCodec):
        return codec.block(1), codec.planes[BLOCKS].width
    return 1, codec.value_type.itemsize
