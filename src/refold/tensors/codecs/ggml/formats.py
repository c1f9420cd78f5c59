"""Each block type's fields: where their bits lie, and what they mean.

Decoding, unpacking and packing all come from this table. Every type follows one formula, in which
each field is repeated to the length of the block, and those that the type lacks drop out:

    scales * subscales * (codebook[codes] * signs + deltas / 8) + offsets * suboffsets
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial

import ml_dtypes
import numpy as np

from refold.basics.errors import RefoldError
from refold.tensors.codecs.ggml.block_types import BLOCK_TYPES
from refold.tensors.codecs.ggml.meanings import (
    ByteFloats,
    Halves,
    Integers,
    Meaning,
    SignedBytes,
    Signs,
    Trits,
    TwoBitTernary,
)
from refold.tensors.codecs.ggml.places import Mover, low_high, run, space_places
from refold.tensors.index import Array

Described = tuple[Array, Meaning]
_BATCH = 2**19  # values whose temporaries stay in the cache, and in the allocator's hands


class Field:
    def __init__(self, places: Array, meaning: Meaning, block_bytes: int) -> None:
        self.mover, self.meaning = Mover(places, block_bytes), meaning
        self.count = meaning.count(len(places))  # in a block

    def read(self, blocks: Array) -> Array:
        return self.meaning.values(self.mover.fetch(blocks))


@dataclass(frozen=True)
class Codebook:
    """Its entries are whole multiples of `unit`, so that decoding can work on bytes."""

    load: Callable[[], Array]
    unit: float = 1.0

    @cached_property
    def entries(self) -> Array:
        return np.asarray(self.load(), np.float32)

    @cached_property
    def levels(self) -> Array:
        return (self.entries / self.unit).astype(np.int8)


@dataclass(frozen=True)
class Format:
    values: int  # in a block
    size: int  # of a block, in bytes
    fields: Mapping[str, Field]
    codebook: Codebook | None

    def batches(self, blocks: int) -> list[slice]:
        step = _BATCH // self.values
        return [slice(start, start + step) for start in range(0, blocks, step)]


def _whole(places: Array, low: int = 0) -> Described:
    return places, Integers(low, low + 2 ** places.shape[1] - 1)


def _odd(places: Array) -> Described:
    return places, Integers(1, 2 ** (places.shape[1] + 1) - 1, step=2)


def _half(byte: int, sign: int = 1) -> Described:
    return space_places(byte, 16), Halves(sign)


def _signs(places: Array) -> Described:
    """Describe a field of signs. Seven bits to an element leave the eighth sign implied."""
    return (places, Signs(even=True)) if places.shape[1] == 7 else (places.reshape(-1, 8), Signs())


def _six_bits(byte: int, nibble: int) -> Described:
    """Describe eight of Q4_K's: four in a byte each, and four in a nibble and leftover bits."""
    rest = low_high(
        space_places(12, 4, (4, 8), bit=4 * nibble), space_places(byte, 2, (4, 8), bit=6)
    )
    return _whole(np.vstack([space_places(byte, 6, (4, 8)), rest]))


def _grid(name: str, factor: float) -> Array:
    from gguf import quants

    holder = getattr(quants, name)
    holder.init_grid()
    return np.asarray(holder.grid[0, 0] * factor)


def _grid_book(name: str, unit: float) -> Codebook:
    return Codebook(partial(_grid, name, unit), unit)


def _iq4_levels() -> Array:
    from gguf.quants import IQ4_NL

    return np.array(IQ4_NL.kvalues)[:, None]


def _floats(dtype: type, count: int) -> Array:
    return np.arange(count, dtype=np.uint8).view(dtype).astype(np.float32)


def _e2m1(zero: float) -> Array:
    """Return the value of each code, with this zero for code 8, which ggml decodes as 0."""
    values = _floats(ml_dtypes.float4_e2m1fn, 16)
    values[8] = zero
    return values[:, None]


_E8M0 = ByteFloats(
    _floats(ml_dtypes.float8_e8m0fnu, 256), 255, "powers of two from 2**-127 to 2**127"
)
_E4M3 = _floats(ml_dtypes.float8_e4m3fn, 127)
# ggml ignores the sign bit, and reads the two NaNs as 0 and 480.
_UE4M3 = ByteFloats(
    np.array([*_E4M3, 0, *_E4M3, 480], np.float32), 127, "the values of float8_e4m3fn from 0 to 448"
)
_K_SCALES = {
    "scales": _half(0),
    "subscales": _six_bits(4, nibble=0),
    "offsets": _half(2, sign=-1),
    "suboffsets": _six_bits(8, nibble=1),
}

_FIELDS: dict[str, dict[str, Described]] = {
    "Q1_0": {"codes": (run(2, 16, 8), Signs(set_bit=1)), "scales": _half(0)},
    "Q2_0": {"codes": _whole(run(2, 64, 2), -1), "scales": _half(0)},
    "Q4_0": {"codes": _whole(run(2, 32, 4, lanes=16), -8), "scales": _half(0)},
    "Q4_1": {"codes": _whole(run(4, 32, 4, lanes=16)), "scales": _half(0), "offsets": _half(2)},
    "Q5_0": {
        "codes": _whole(low_high(run(6, 32, 4, lanes=16), run(2, 32, 1)), -16),
        "scales": _half(0),
    },
    "Q5_1": {
        "codes": _whole(low_high(run(8, 32, 4, lanes=16), run(4, 32, 1))),
        "scales": _half(0),
        "offsets": _half(2),
    },
    "Q8_0": {"codes": (run(2, 32, 8), SignedBytes()), "scales": _half(0)},
    "Q2_K": {
        "codes": _whole(run(16, 256, 2, lanes=32)),
        "scales": _half(80),
        "subscales": _whole(space_places(0, 4, (16, 8))),
        "offsets": _half(82, sign=-1),
        "suboffsets": _whole(space_places(0, 4, (16, 8), bit=4)),
    },
    "Q3_K": {
        "codes": _whole(low_high(run(32, 256, 2, lanes=32), run(0, 256, 1, lanes=32)), -4),
        "scales": _half(108),
        "subscales": _whole(low_high(run(96, 16, 4, lanes=8), run(104, 16, 2, lanes=4)), -32),
    },
    "Q4_K": {"codes": _whole(run(16, 256, 4, lanes=32)), **_K_SCALES},
    "Q5_K": {
        "codes": _whole(low_high(run(48, 256, 4, lanes=32), run(16, 256, 1, lanes=32))),
        **_K_SCALES,
    },
    "Q6_K": {
        "codes": _whole(low_high(run(0, 256, 4, lanes=64), run(128, 256, 2, lanes=32)), -32),
        "scales": _half(208),
        "subscales": (run(192, 16, 8), SignedBytes()),
    },
    "TQ1_0": {"codes": (run(0, 52, 8), Trits(((32, 5), (16, 5), (4, 4)))), "scales": _half(52)},
    "TQ2_0": {"codes": (run(0, 256, 2, lanes=32), TwoBitTernary(-1, 1)), "scales": _half(64)},
    "IQ1_S": {
        "codes": _whole(low_high(run(2, 32, 8), space_places(34, 3, (8, 16), (4, 3)))),
        "deltas": _signs(space_places(34, 1, (8, 16), bit=15)),
        "scales": _half(0),
        "subscales": _odd(space_places(34, 3, (8, 16), bit=12)),
    },
    "IQ1_M": {
        "codes": _whole(low_high(run(0, 32, 8), space_places(32, 3, (32, 4)))),
        "deltas": _signs(space_places(32, 1, (32, 4), bit=3)),
        "scales": (space_places(48, 4, (4, 16), bit=12).reshape(1, 16), Halves()),
        "subscales": _odd(space_places(48, 3, (4, 16), (4, 3))),
    },
    "IQ2_XXS": {
        "codes": _whole(space_places(2, 8, (8, 64), (4, 8))),
        "signs": _signs(space_places(6, 7, (8, 64), (4, 7))),
        "scales": _half(0),
        "subscales": _odd(space_places(6, 4, (8, 64), bit=28)),
    },
    "IQ2_XS": {
        "codes": _whole(space_places(2, 9, (32, 16))),
        "signs": _signs(space_places(2, 7, (32, 16), bit=9)),
        "scales": _half(0),
        "subscales": _odd(run(66, 16, 4)),
    },
    "IQ2_S": {
        "codes": _whole(low_high(run(2, 32, 8), run(66, 32, 2))),
        "signs": _signs(run(34, 32, 8)),
        "scales": _half(0),
        "subscales": _odd(run(74, 16, 4)),
    },
    "IQ3_XXS": {
        "codes": _whole(run(2, 64, 8)),
        "signs": _signs(space_places(66, 7, (8, 32), (4, 7))),
        "scales": _half(0),
        "subscales": _odd(space_places(66, 4, (8, 32), bit=28)),
    },
    "IQ3_S": {
        "codes": _whole(low_high(run(2, 64, 8), run(66, 64, 1))),
        "signs": _signs(run(74, 32, 8)),
        "scales": _half(0),
        "subscales": _odd(run(106, 8, 4)),
    },
    "IQ4_NL": {"codes": _whole(run(2, 32, 4, lanes=16)), "scales": _half(0)},
    "IQ4_XS": {
        "codes": _whole(run(8, 256, 4, lanes=16)),
        "scales": _half(0),
        "subscales": _whole(low_high(run(4, 8, 4), run(2, 8, 2)), -32),
    },
    "MXFP4": {"codes": _whole(run(1, 32, 4, lanes=16)), "scales": (run(0, 1, 8), _E8M0)},
    "NVFP4": {"codes": _whole(run(4, 64, 4, lanes=8)), "scales": (run(0, 4, 8), _UE4M3)},
}
_CODEBOOKS = {
    **dict.fromkeys(("IQ1_S", "IQ1_M"), Codebook(partial(_grid, "IQ1_S", 1), 1 / 8)),
    "IQ2_XXS": _grid_book("IQ2_XXS", 1 / 8),
    "IQ2_XS": _grid_book("IQ2_XS", 1 / 8),
    "IQ2_S": _grid_book("IQ2_S", 1 / 8),
    "IQ3_XXS": _grid_book("IQ3_XXS", 1 / 4),
    "IQ3_S": _grid_book("IQ3_S", 1),
    **dict.fromkeys(("IQ4_NL", "IQ4_XS"), Codebook(_iq4_levels)),
    "MXFP4": Codebook(partial(_e2m1, zero=-0.0), 1 / 2),
    "NVFP4": Codebook(partial(_e2m1, zero=0.0), 1 / 2),
}
DESCRIBED = tuple(_FIELDS)


def codebook_entries(name: str) -> Array:
    return _CODEBOOKS[name].entries


@cache
def format_of(name: str) -> Format:
    if name not in _FIELDS:
        raise RefoldError(f"refold can copy {name} from one GGUF to another, but cannot decode it.")
    _, values, size, _ = BLOCK_TYPES[name]
    fields = {key: Field(places, meaning, size) for key, (places, meaning) in _FIELDS[name].items()}
    return Format(values, size, fields, _CODEBOOKS.get(name))
