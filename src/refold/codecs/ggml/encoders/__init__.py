"""Encoders that give the bytes of ggml's reference, built without fused multiply-add.

ggml works on one block at a time. These kernels work on several, one in each SIMD lane, and do the
same float operations in the same order on each. Reordering any of them changes the bytes.
"""

from importlib import import_module

import numpy as np

from refold.codecs.ggml.types import block_size, codec_named
from refold.lazy.index import Array

_TYPES = {  # the module of the kernel, and the bytes at which a block's float16 scales start
    "Q4_0": ("plain_kernels", [0]),
    "Q4_1": ("plain_kernels", [0, 2]),
    "Q5_0": ("plain_kernels", [0]),
    "Q5_1": ("plain_kernels", [0, 2]),
    "Q8_0": ("plain_kernels", [0]),
    "MXFP4": ("plain_kernels", []),
    "TQ1_0": ("plain_kernels", [52]),
    "TQ2_0": ("plain_kernels", [64]),
    "Q2_K": ("offset_kernels", [80, 82]),
    "Q4_K": ("offset_kernels", [0, 2]),
    "Q5_K": ("offset_kernels", [0, 2]),
    "Q3_K": ("centred_kernels", [108]),
    "Q6_K": ("centred_kernels", [208]),
}
ENCODABLE = tuple(_TYPES)


def encode_blocks(name: str, values: Array) -> Array:
    """A row of bytes for each row of finite, contiguous float32 values in whole blocks."""
    from refold.codecs.ggml.encoders.lanes import LANES

    kernel = getattr(import_module(f"{__name__}.{_TYPES[name][0]}"), name.lower())
    (rows, cols), (block, size) = values.shape, block_size(codec_named(name))
    # The kernels check no bounds.
    assert values.dtype == np.float32 and values.flags.c_contiguous and cols % block == 0
    blocks = values.reshape(-1, block)
    whole = len(blocks) // LANES * LANES
    out = np.empty((whole + LANES, size), np.uint8)
    kernel(blocks[:whole], out[:whole])
    if whole < len(blocks):
        kernel(np.resize(blocks[whole:], (LANES, block)), out[whole:])
    return out[: len(blocks)].reshape(rows, cols // block * size)


def count_overflows(name: str, encoded: Array) -> int:
    """How many values lie in blocks with a scale too large for a float16."""
    block, size = block_size(codec_named(name))
    high_bytes = encoded.reshape(-1, size)[:, [start + 1 for start in _TYPES[name][1]]]
    infinite = high_bytes & 0x7C == 0x7C
    return block * int(np.count_nonzero(infinite.any(axis=1))) if infinite.any() else 0
