"""DLPack capsules of NumPy arrays, also of the types that NumPy itself cannot export."""

import ctypes
from typing import Any

from refold.tensors.index import Array

CPU = (1, 0)  # DLPack's device type and number
# DLPack's codes for the types of ml_dtypes.
_CODES = {
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}


class _Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of a DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_of(values: Array, **options: Any) -> Any:
    """Return `values.__dlpack__(**options)`. Other floats go as integers, and are relabelled."""
    if values.dtype.name not in _CODES:
        return values.__dlpack__(**options)
    capsule = values.view(f"u{values.itemsize}").__dlpack__(**options)
    name = _name_of(capsule)
    address = _address_of(capsule, name)
    is_versioned = name == b"dltensor_versioned"
    tensor = (
        _Versioned.from_address(address).tensor if is_versioned else _Tensor.from_address(address)
    )
    tensor.type_code = _CODES[values.dtype.name]
    return capsule
