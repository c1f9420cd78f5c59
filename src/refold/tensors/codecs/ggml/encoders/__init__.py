"""Encoders that give the bytes of ggml's reference, built without fused multiply-add.

ggml works on one block at a time. These kernels work on several, one in each SIMD lane, and do the
same float operations in the same order on each. Reordering any of them changes the bytes.
"""

from functools import cache

import numpy as np

from refold.tensors.codecs.ggml.block_types import BLOCK_TYPES
from refold.tensors.index import Array

NEED_IMPORTANCE = ("IQ1_S", "IQ2_XXS", "IQ2_XS")
USE_IMPORTANCE = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *(*NEED_IMPORTANCE, "IQ1_M", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
)
ENCODABLE = (*USE_IMPORTANCE, "Q1_0", "Q8_0", "MXFP4", "TQ1_0", "TQ2_0")


def encode_blocks(name: str, values: Array, importance: Array | None = None) -> Array:
    """Return a row of bytes for each row of finite, contiguous float32 or bf16 in whole blocks.

    `importance` is a float32 for each column, none of them negative.
    """
    from refold.tensors.codecs.ggml.encoders.kernels import run_encoder

    return run_encoder(name, values, importance)


def count_overflows(name: str, encoded: Array) -> int:
    """Return how many values lie in blocks with a scale too large for a float16."""
    _, values, size, _ = BLOCK_TYPES[name]
    blocks = encoded.reshape(-1, size)
    lost = np.zeros(len(blocks), bool)
    for masks in _exponent_masks(name):
        lost |= np.all([blocks[:, at] & mask == mask for at, mask in masks.items()], axis=0)
    return values * int(np.count_nonzero(lost))


@cache
def _exponent_masks(name: str) -> list[dict[int, int]]:
    """Return for each float16 of a block the bits of its exponent, by the byte that holds them."""
    from refold.tensors.codecs.ggml.formats import format_of
    from refold.tensors.codecs.ggml.meanings import Halves

    halves = [f for f in format_of(name).fields.values() if isinstance(f.meaning, Halves)]
    places = (np.divmod(field.mover.places[0, 10:15], 8) for field in halves)
    return [{at: int((1 << bit[byte == at]).sum()) for at in set(byte)} for byte, bit in places]
