"""MXFP4 between ggml's order of nibbles and the usual one. Arrays have a row for each block."""

import numpy as np

from refold.kernels.jit import kernel
from refold.tensors.index import Array


@kernel
def codes_of_blocks(blocks: Array) -> Array:
    codes = np.empty((len(blocks), 16), np.uint8)
    for block in range(len(blocks)):
        for i in range(8):
            even, odd = blocks[block, 1 + 2 * i], blocks[block, 2 + 2 * i]
            codes[block, i] = even & 0x0F | odd << 4
            codes[block, 8 + i] = even >> 4 | odd & 0xF0
    return codes


@kernel
def blocks_of_codes(codes: Array, scales: Array) -> Array:
    blocks = np.empty((len(codes), 17), np.uint8)
    for block in range(len(codes)):
        blocks[block, 0] = scales[block, 0]
        for i in range(8):
            low, high = codes[block, i], codes[block, 8 + i]
            blocks[block, 1 + 2 * i] = low & 0x0F | high << 4
            blocks[block, 2 + 2 * i] = low >> 4 | high & 0xF0
    return blocks
