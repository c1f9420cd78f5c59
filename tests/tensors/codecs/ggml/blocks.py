"""Blocks of every ggml type, made and read by gguf-py."""

import gguf
import numpy as np

from refold.tensors.codecs import ggml
from refold.tensors.codecs.ggml.formats import DESCRIBED
from refold.tensors.leaves import InMemory

# Q2_0 is newer than gguf-py's release, and has its own tests.
NAMED_BY_GGUF_PY = [name for name in DESCRIBED if name != "Q2_0"]


def random_blocks(name, shape, seed=0):
    """Any bytes at all, for values of this shape."""
    size = gguf.quant_shape_to_byte_shape(shape, gguf.GGMLQuantizationType[name])
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def valid_blocks(name, shape, seed=0):
    """Random, but such as an encoder could write, and with values of a weight's size."""
    kind = gguf.GGMLQuantizationType[name]
    random = np.random.default_rng(seed)
    if name.startswith("TQ"):
        return gguf.quantize(random.normal(0, 0.02, shape).astype(np.float32), kind)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    pool = random.integers(0, 256, (2048, size), np.uint8)
    if name == "NVFP4":
        pool[:, :4] %= 32
    if name == "Q1_0":
        pool[:, 1] &= 0x9F
    else:
        pool = pool[np.abs(dequantize(name, pool)).max(axis=1) < 0.5]
    picks = random.integers(len(pool), size=(*shape[:-1], shape[-1] // values))
    return pool[picks].reshape(*shape[:-1], -1)


def dequantize(name, blocks):
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])


def tensor_of(name, blocks):
    codec = ggml.codec_named(name)
    values, size = ggml.block_size(codec)
    shape = (*blocks.shape[:-1], blocks.shape[-1] // size * values)
    return ggml.from_blocks(InMemory(blocks), shape, codec)
