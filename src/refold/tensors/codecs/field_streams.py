"""Integers of up to eight bits, between a byte for each and one little-endian stream of bits."""

import numpy as np

from refold.kernels.compiler import kernel
from refold.kernels.control import loop, runs
from refold.kernels.lanes import reinterpret, shuffle
from refold.kernels.memory import Buffer
from refold.kernels.trace import BYTE, INDEX
from refold.tensors.index import Array

_WORD = 8  # bytes, and so fields, that are moved at once


def pack_fields(fields: Array, width: int) -> Array:
    """Return the stream of a contiguous array of bytes, which must fill whole words or pairs."""
    fields = fields.ravel()
    if width == 8:
        return fields
    stream = np.empty(len(fields) * width // 8 + _WORD, np.uint8)
    if width == 4:
        _pack_nibbles(fields.view(np.uint16), stream)
    else:
        _pack_words(fields.view(np.uint64), stream, width=width)
    return stream[:-_WORD]


def split_fields(streams: Array, width: int) -> Array:
    """Return a byte for each field in each row of a contiguous matrix of bytes.

    Rows are filled up with zeros to a multiple of eight fields, unless the fields are nibbles.
    """
    if width == 8:
        return streams
    if width == 4:
        return split_nibbles(streams, high_first=False)
    rows, words = len(streams), -(-streams.shape[1] // width)
    padded = np.zeros(rows * words * width + _WORD, np.uint8)
    padded[:-_WORD].reshape(rows, -1)[:, : streams.shape[1]] = streams
    fields = np.empty((rows, words), np.uint64)
    _split_words(padded, fields, width=width)
    return fields.view(np.uint8)


def split_nibbles(packed: Array, *, high_first: bool) -> Array:
    pairs = np.empty(packed.shape, np.uint16)
    _split_nibbles(packed, pairs, high_first=high_first)
    return pairs.view(np.uint8)


@kernel
def _pack_nibbles(pairs: Buffer, stream: Buffer) -> None:
    for run in runs(pairs.size):
        pair = pairs[run]
        stream[run] = pair | pair >> 4


@kernel
def _split_nibbles(packed: Buffer, pairs: Buffer, *, high_first: bool) -> None:
    for run in runs(packed.size):
        byte = packed[run]
        low, high = byte & 15, byte >> 4
        pairs[run] = high | low << 8 if high_first else low | high << 8


def _low_halves(count: int, width: int) -> int:
    """Return the mask of `count` fields at the bottom of each `2 * count` bytes of a word."""
    return sum((1 << count * width) - 1 << start for start in range(0, 64, 16 * count))


@kernel
def _pack_words(words: Buffer, stream: Buffer, *, width: int) -> None:
    """Close the fields up in pairs, fours and eights. Each store covers the end of the last."""
    for i in loop(words.size):
        word = words[i]
        for count in (1, 2, 4):
            mask = _low_halves(count, width)
            word = word & mask | (word >> 8 * count & mask) << count * width
        (stream.raw + i * width).of(INDEX)[0] = word


@kernel
def _split_words(stream: Buffer, words: Buffer, *, width: int) -> None:
    for i in loop(words.size):
        word = (stream.raw + i * width).of(INDEX)[0]
        for count in (4, 2, 1):
            mask = _low_halves(count, width)
            word = word & mask | (word >> count * width & mask) << 8 * count
        words[i] = word


def split_interleaved_nibbles(packed: Array) -> Array:
    """Return a byte for each nibble of 32-bit words, which hold the even ones and then the odd."""
    fields = np.empty((len(packed), 2 * packed.shape[1]), np.uint8)
    _split_interleaved(packed.view(np.uint32), fields.view(np.uint64))
    return fields


@kernel
def _split_interleaved(words: Buffer, octets: Buffer) -> None:
    for run in runs(words.size, width=4):
        word = words[run]
        low, high = (reinterpret(half & 0x0F0F0F0F, BYTE) for half in (word, word >> 4))
        order = [4 * i + place for i in range(4) for place in (0, 2, 16, 18, 1, 3, 17, 19)]
        octets[run] = reinterpret(shuffle(low, high, order), INDEX)
