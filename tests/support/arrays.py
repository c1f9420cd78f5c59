"""NumPy arrays to and from safetensors files, for the tests that must run without any oracle."""

import json

import ml_dtypes
import numpy as np

# In the order in which the safetensors library stores them.
_TYPES = {
    "U64": np.uint64,
    "I64": np.int64,
    "F64": np.float64,
    "F32": np.float32,
    "U32": np.uint32,
    "I32": np.int32,
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "U16": np.uint16,
    "I16": np.int16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
    "C64": np.complex64,
}
_NAMES = {np.dtype(kind): name for name, kind in _TYPES.items()}


def save_file(arrays, path, metadata=None):
    names = sorted(arrays, key=lambda name: ([*_NAMES].index(arrays[name].dtype), name))
    header, start = {"__metadata__": metadata} if metadata else {}, 0
    for name, array in ((name, arrays[name]) for name in names):
        place = [start, start := start + array.nbytes]
        header[name] = {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": place}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    values = (arrays[name].tobytes() for name in names)
    path.write_bytes(b"".join([len(text).to_bytes(8, "little"), text, *values]))


def load_file(path):
    stored = path.read_bytes()
    start = 8 + int.from_bytes(stored[:8], "little")
    header, values = json.loads(stored[8:start]), bytearray(stored[start:])
    header.pop("__metadata__", None)
    found = {}
    for name, entry in header.items():
        flat = np.frombuffer(values[slice(*entry["data_offsets"])], _TYPES[entry["dtype"]])
        found[name] = flat.reshape(entry["shape"])
    return found
