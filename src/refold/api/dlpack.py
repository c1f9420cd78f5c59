"""NumPy arrays to and from DLPack, also of the types that NumPy itself cannot exchange."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

from refold.tensors.index import Array

CPU = (1, 0)  # DLPack's device type and number
_UNSIGNED = 1  # DLPack's code for such integers
# Its codes for the types of ml_dtypes.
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
    _tensor_in(capsule).type_code = _CODES[values.dtype.name]
    return capsule


def array_of(value: Any) -> Array:
    """Return `numpy.from_dlpack(value)`, copied to the CPU if it lies on another device."""
    importing = _Importing(value)
    values = np.from_dlpack(importing)
    return values.view(getattr(ml_dtypes, importing.type_name)) if importing.type_name else values


class _Importing:
    """Stands for a value, and relabels as integers the floats that NumPy lacks."""

    def __init__(self, value: Any) -> None:
        self.value, self.type_name = value, ""

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU

    def __dlpack__(self, **options: Any) -> Any:
        if self.value.__dlpack_device__()[0] != CPU[0]:
            options |= {"dl_device": CPU}
        capsule = self.value.__dlpack__(**options)
        tensor = _tensor_in(capsule)
        if not tensor.data:  # NumPy would hand out fresh memory
            raise BufferError("it has no data")
        self.type_name = next((n for n, code in _CODES.items() if code == tensor.type_code), "")
        if self.type_name:
            tensor.type_code = _UNSIGNED
        return capsule


def _tensor_in(capsule: Any) -> Any:
    name = _name_of(capsule)
    address = _address_of(capsule, name)
    if name == b"dltensor_versioned":
        return _Versioned.from_address(address).tensor
    return _Tensor.from_address(address)
