"""MXFP4 between ggml's order of nibbles and the usual one. Arrays have a row for each block."""

import numpy as np

from refold.kernels.compiler import kernel
from refold.kernels.control import loop
from refold.kernels.lanes import interleave, join, pick
from refold.kernels.memory import Buffer
from refold.kernels.trace import BYTE
from refold.kernels.values import Value
from refold.tensors.index import Array

_CODE_BYTES = 16


def codes_of_blocks(blocks: Array) -> Array:
    codes = np.empty((len(blocks), _CODE_BYTES), np.uint8)
    _fill_codes(blocks, codes)
    return codes


def blocks_of_codes(codes: Array, scales: Array) -> Array:
    blocks = np.empty((len(codes), 1 + _CODE_BYTES), np.uint8)
    _fill_blocks(codes, scales, blocks)
    return blocks


def _swap_nibbles(first: Value, second: Value) -> tuple[Value, Value]:
    """Return the bytes of both low nibbles, and of both high ones."""
    return first & 0x0F | second << 4, first >> 4 | second & 0xF0


@kernel
def _fill_codes(blocks: Buffer, codes: Buffer) -> None:
    for block in loop(blocks.shape[0]):
        stored = (blocks.row(block).raw + 1).of(BYTE, _CODE_BYTES)[0]
        even, odd = (pick(stored, range(side, _CODE_BYTES, 2)) for side in (0, 1))
        codes.raw.of(BYTE, _CODE_BYTES)[block] = join(_swap_nibbles(even, odd))


@kernel
def _fill_blocks(codes: Buffer, scales: Buffer, blocks: Buffer) -> None:
    halves = codes.raw.of(BYTE, _CODE_BYTES // 2)
    for block in loop(blocks.shape[0]):
        blocks.row(block)[0] = scales[block]
        stored = interleave(*_swap_nibbles(halves[2 * block], halves[2 * block + 1]))
        (blocks.row(block).raw + 1).of(BYTE, _CODE_BYTES)[0] = stored
