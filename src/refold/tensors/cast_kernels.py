"""Conversions between bf16, f16 and f32 on their bits, branch-free so that they vectorize."""

from typing import Any

import numpy as np

from refold.kernels.jit import inline, kernel
from refold.tensors.index import Array

_u32 = np.uint32


@inline
def bf16_to_f32_bits(word: Any) -> Any:
    return _u32(_u32(word) << _u32(16))


@inline
def f32_to_bf16_bits(word: Any) -> Any:
    rounded = _u32(word + _u32(0x7FFF) + _u32(_u32(word >> _u32(16)) & _u32(1))) >> _u32(16)
    quiet_nan = _u32(word >> _u32(16)) | _u32(0x40)
    return np.uint16(quiet_nan if _u32(word & _u32(0x7FFFFFFF)) > _u32(0x7F800000) else rounded)


@inline
def f16_to_f32_bits(word: Any) -> Any:
    sign = _u32(_u32(_u32(word) & _u32(0x8000)) << _u32(16))
    magnitude = _u32(_u32(word) & _u32(0x7FFF))
    moved = _u32(magnitude << _u32(13))
    subnormal = np.float32(np.float32(np.int32(magnitude)) * np.float32(2.0**-24)).view(_u32)
    bias = _u32(0x70000000) if magnitude >= _u32(0x7C00) else _u32(0x38000000)
    return _u32(sign | (subnormal if magnitude < _u32(0x400) else _u32(moved + bias)))


@inline
def f32_to_f16_bits(word: Any) -> Any:
    sign = _u32(_u32(word >> _u32(16)) & _u32(0x8000))
    magnitude = _u32(word & _u32(0x7FFFFFFF))
    odd = _u32(_u32(magnitude >> _u32(13)) & _u32(1))
    normal = _u32(_u32(magnitude - _u32(0x38000000) + _u32(0xFFF) + odd) >> _u32(13))
    # Adding a half leaves the value, rounded to a multiple of 2**-24, in the low bits.
    aligned = np.float32(_u32(magnitude).view(np.float32) + np.float32(0.5)).view(_u32)
    finite = _u32(aligned - _u32(0x3F000000)) if magnitude < _u32(0x38800000) else normal
    beyond = _u32(0x7E00) if magnitude > _u32(0x7F800000) else _u32(0x7C00)
    return np.uint16(sign | (beyond if magnitude >= _u32(0x47800000) else finite))


@kernel
def _f32_to_bf16(source: Array, out: Array) -> None:
    for i in range(len(source)):
        out[i] = f32_to_bf16_bits(source[i])


@kernel
def _f16_to_f32(source: Array, out: Array) -> None:
    for i in range(len(source)):
        out[i] = f16_to_f32_bits(source[i])


@kernel
def _f32_to_f16(source: Array, out: Array) -> None:
    for i in range(len(source)):
        out[i] = f32_to_f16_bits(source[i])


@kernel
def _bf16_to_f16(source: Array, out: Array) -> None:
    for i in range(len(source)):
        out[i] = f32_to_f16_bits(bf16_to_f32_bits(source[i]))


@kernel
def _f16_to_bf16(source: Array, out: Array) -> None:
    for i in range(len(source)):
        out[i] = f32_to_bf16_bits(f16_to_f32_bits(source[i]))


CASTS = {
    ("f32", "bf16"): _f32_to_bf16,
    ("f16", "f32"): _f16_to_f32,
    ("f32", "f16"): _f32_to_f16,
    ("bf16", "f16"): _bf16_to_f16,
    ("f16", "bf16"): _f16_to_bf16,
}
