"""The embeddings that llama.cpp's libmtmd gives an input. It runs in a process of its own."""

import ctypes
import os
import subprocess
import sys
from ctypes import c_bool, c_char_p, c_size_t, c_uint32, c_void_p

import numpy as np


class _Parameters(ctypes.Structure):
    """Larger than either of the library's own, which are passed on with their defaults."""

    _fields_ = (("opaque", ctypes.c_uint64 * 64),)


class _Text(ctypes.Structure):
    _fields_ = (("text", c_char_p), ("add_special", c_bool), ("parse_special", c_bool))


def embeddings(model, mmproj, image):
    """Return one row for each token of an image (bytes of [height, width, 3]) or a sound."""
    from tests.support import oracles

    library, data = oracles.file(oracles.LLAMA_CPP / "lib/libmtmd.so"), mmproj.with_suffix(".npy")
    np.save(data, image)
    command = [sys.executable, __file__, library, model, mmproj, data]
    quiet = os.environ | {"GGML_NO_BACKTRACE": "1"}
    result = subprocess.run(
        command, env=quiet, capture_output=True, text=True, errors="replace", timeout=900
    )
    assert result.returncode == 0, result.stderr[-1000:]
    return np.load(data)


def without_own_keys(path, copy):
    """Copy an mmproj file, with refold's keys under names that mean nothing."""
    copy.write_bytes(path.read_bytes().replace(b"refold.", b"nobody."))


def _encode(library_path, model_path, mmproj_path, data):
    library = ctypes.CDLL(library_path)

    def call(name, result, *arguments):
        function = getattr(library, name)
        function.restype = result
        value = function(*arguments)
        if result is c_void_p:
            assert value, f"{name} failed"
            return c_void_p(value)
        return value

    call("ggml_backend_load_all", None)
    settings = call("llama_model_default_params", _Parameters)
    model = call("llama_model_load_from_file", c_void_p, model_path.encode(), settings)
    settings = call("mtmd_context_params_default", _Parameters)
    context = call("mtmd_init_from_file", c_void_p, mmproj_path.encode(), model, settings)
    image = np.load(data)
    if image.ndim == 1:
        bitmap = call(
            "mtmd_bitmap_init_from_audio", c_void_p, c_size_t(image.size), image.tobytes()
        )
    else:
        sizes = map(c_uint32, image.shape[1::-1])
        bitmap = call("mtmd_bitmap_init", c_void_p, *sizes, image.tobytes())
    chunks = call("mtmd_input_chunks_init", c_void_p)
    text = _Text(call("mtmd_default_marker", c_char_p), False, True)
    arguments = context, chunks, ctypes.byref(text), ctypes.byref(bitmap), c_size_t(1)
    assert call("mtmd_tokenize", ctypes.c_int, *arguments) == 0
    width, rows = call("llama_model_n_embd_inp", ctypes.c_int, model), []
    for number in range(call("mtmd_input_chunks_size", c_size_t, chunks)):
        chunk = call("mtmd_input_chunks_get", c_void_p, chunks, c_size_t(number))
        if call("mtmd_input_chunk_get_type", ctypes.c_int, chunk):
            assert call("mtmd_encode_chunk", ctypes.c_int, context, chunk) == 0
            values = call("mtmd_get_output_embd", ctypes.POINTER(ctypes.c_float), context)
            tokens = call("mtmd_input_chunk_get_n_tokens", c_size_t, chunk)
            rows.append(np.ctypeslib.as_array(values, (tokens, width)).copy())
    np.save(data, np.concatenate(rows))


if __name__ == "__main__":
    _encode(*sys.argv[1:])
