"""Encoders that give the bytes of ggml's reference, built without fused multiply-add.

ggml works on one block at a time. These kernels work on several, one in each SIMD lane, and do the
same float operations in the same order on each. Reordering any of them changes the bytes.
"""

from importlib import import_module
from typing import NamedTuple

import numpy as np

from refold.lazy.index import Array


class _Type(NamedTuple):
    module: str  # of its kernel
    values: int  # in a block
    size: int  # of a block, in bytes
    halves: list[int]  # the bytes at which its float16 scales start


_TYPES = {
    "Q4_0": _Type("plain_kernels", 32, 18, [0]),
    "Q4_1": _Type("plain_kernels", 32, 20, [0, 2]),
    "Q5_0": _Type("plain_kernels", 32, 22, [0]),
    "Q5_1": _Type("plain_kernels", 32, 24, [0, 2]),
    "Q8_0": _Type("plain_kernels", 32, 34, [0]),
    "MXFP4": _Type("plain_kernels", 32, 17, []),
    "TQ1_0": _Type("plain_kernels", 256, 54, [52]),
    "TQ2_0": _Type("plain_kernels", 256, 66, [64]),
    "Q2_K": _Type("offset_kernels", 256, 84, [80, 82]),
    "Q4_K": _Type("offset_kernels", 256, 144, [0, 2]),
    "Q5_K": _Type("offset_kernels", 256, 176, [0, 2]),
    "Q3_K": _Type("centred_kernels", 256, 110, [108]),
    "Q6_K": _Type("centred_kernels", 256, 210, [208]),
}
ENCODABLE = tuple(_TYPES)


def encode_blocks(name: str, values: Array) -> Array:
    """A row of bytes for each row of finite, contiguous float32 values in whole blocks."""
    from refold.codecs.ggml.encoders.lanes import LANES

    (rows, cols), (module, block, size, _) = values.shape, _TYPES[name]
    kernel = getattr(import_module(f"{__name__}.{module}"), name.lower())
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
    _, block, size, halves = _TYPES[name]
    high_bytes = encoded.reshape(-1, size)[:, [start + 1 for start in halves]]
    infinite = high_bytes & 0x7C == 0x7C
    return block * int(np.count_nonzero(infinite.any(axis=1))) if infinite.any() else 0
