"""Encoders that give the bytes of ggml's reference, built without fused multiply-add.

ggml works on one block at a time. These kernels work on several, one in each SIMD lane, and do the
same float operations in the same order on each. Reordering any of them changes the bytes.
"""

import numpy as np

from refold.tensors.index import Array

NEED_IMPORTANCE = ("IQ1_S", "IQ2_XXS", "IQ2_XS")
USE_IMPORTANCE = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *(*NEED_IMPORTANCE, "IQ1_M", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
)
ENCODABLE = (*USE_IMPORTANCE, "Q1_0", "Q8_0", "MXFP4", "TQ1_0", "TQ2_0")


def encode_blocks(name: str, values: Array, importance: Array | None = None) -> Array:
    """A row of bytes for each row of finite, contiguous float32 values in whole blocks.

    `importance` is a float32 for each column, none of them negative.
    """
    from refold.tensors.codecs.ggml.encoders.kernels import run_encoder

    return run_encoder(name, values, importance)


def count_overflows(name: str, encoded: Array) -> int:
    """How many values lie in blocks with a scale too large for a float16."""
    from refold.tensors.codecs.ggml.formats import format_of
    from refold.tensors.codecs.ggml.meanings import Halves

    form = format_of(name)
    blocks = encoded.reshape(-1, form.size)
    lost = np.zeros(len(blocks), bool)
    for field in form.fields.values():
        if isinstance(field.meaning, Halves):
            byte, bit = np.divmod(field.mover.places[0, 10:15], 8)  # of the exponent
            masks = {at: int((1 << bit[byte == at]).sum()) for at in set(byte)}
            lost |= np.all([blocks[:, at] & mask == mask for at, mask in masks.items()], axis=0)
    return form.values * int(np.count_nonzero(lost))
