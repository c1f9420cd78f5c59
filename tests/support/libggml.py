"""ggml's own quantizers, called through ctypes."""

import ctypes
from functools import cache

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from tests.support import oracles


@cache
def _quantize_chunk():
    folder = oracles.file(oracles.LLAMA_CPP / "lib")
    library = ctypes.CDLL(
        str(oracles.file(min(folder.glob("libggml-base.*"), default=folder / "libggml-base")))
    )
    function = library.ggml_quantize_chunk
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    function.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    function.restype = ctypes.c_size_t
    return function


def quantize(name, values, importance=None):
    """What llama-quantize makes of a matrix, given each column's importance: bytes for each row."""
    kind = GGMLQuantizationType[name]
    block, size = GGML_QUANT_SIZES[kind]
    values = np.ascontiguousarray(values, np.float32)
    rows, cols = values.shape
    out = np.zeros((rows, cols // block * size), np.uint8)
    weights = None if importance is None else np.ascontiguousarray(importance, np.float32).ctypes
    written = _quantize_chunk()(kind, values.ctypes, out.ctypes, 0, rows, cols, weights)
    assert written == out.size
    return out
