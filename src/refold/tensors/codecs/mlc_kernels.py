"""The loops of MLC's group quantization."""

from typing import Any

import numpy as np

from refold.kernels.jit import inline, kernel
from refold.tensors.index import Array

_u32, _f32 = np.uint32, np.float32
_LEAST_NORMAL_HALF = 0x38800000  # the bits of 2**-14 as a float32
_HALF_OVERFLOW = 65520  # the least value that rounds to infinity


@inline
def _to_half_precision(value: Any) -> Any:
    """Adding and removing 1.5 * 2**13 times a value's power of two leaves it float16's 11 bits."""
    power = max(_u32(_f32(value).view(_u32) & _u32(0x7F800000)), _u32(_LEAST_NORMAL_HALF))
    large = _f32(_u32(power).view(_f32) * _f32(1.5 * 2**13))
    return _f32(_f32(value + large) - large)


@kernel
def choose_scales(groups: Array, zero_code: Any, half_precision: bool) -> Array:
    """From the bits of float32 values, which order as their magnitudes do."""
    largest = np.empty(len(groups), _u32)
    for i in range(len(groups)):
        found = _u32(0)
        for k in range(groups.shape[1]):
            found = max(found, _u32(groups[i, k] & _u32(0x7FFFFFFF)))
        largest[i] = found
    scales = largest.view(_f32)
    for i in range(len(scales)):
        rounded = _to_half_precision(_to_half_precision(scales[i]) / zero_code)
        rounded = rounded if scales[i] < _HALF_OVERFLOW else _f32(np.inf)
        scales[i] = rounded if half_precision else scales[i] / zero_code
    return scales


@kernel
def choose_codes(groups: Array, scales: Array, zero_code: Any, half_precision: bool) -> Array:
    out = np.empty(groups.shape, np.uint8)
    for i in range(len(groups)):
        scale = scales[i]
        for k in range(groups.shape[1]):
            value = groups[i, k]
            steps = (_to_half_precision(value) if half_precision else value) / scale
            steps = steps if steps > -zero_code else -zero_code  # 0 / 0 too, as in MLC
            steps = steps if steps < zero_code else zero_code
            rounded = _to_half_precision(_to_half_precision(steps) + zero_code)
            out[i, k] = np.int32(np.rint(rounded if half_precision else steps + zero_code))
    return out


@inline
def _pack(codes: Array, width: int, per_word: int) -> Array:
    out = np.empty(len(codes) // per_word, _u32)
    for i in range(len(out)):
        word = _u32(0)
        for k in range(per_word):
            word = _u32(word | _u32(codes[i * per_word + k]) << _u32(width * k))
        out[i] = word
    return out


@inline
def _unpack(words: Array, scales: Array, out: Array, width: int, per_word: int) -> None:
    mask = (1 << width) - 1
    for i in range(len(words)):
        word, scale = words[i], scales[i >> 2]
        for k in range(per_word):
            out[i * per_word + k] = _f32((word >> width * k & mask) - (mask >> 1)) * scale


# One kernel for each width, so that its inner loop unrolls.


@kernel
def _pack_4(codes: Array) -> Array:
    return _pack(codes, 4, 8)


@kernel
def _pack_3(codes: Array) -> Array:
    return _pack(codes, 3, 10)


@kernel
def _unpack_4(words: Array, scales: Array, out: Array) -> None:
    _unpack(words, scales, out, 4, 8)


@kernel
def _unpack_3(words: Array, scales: Array, out: Array) -> None:
    _unpack(words, scales, out, 3, 10)


PACK = {4: _pack_4, 3: _pack_3}
UNPACK = {4: _unpack_4, 3: _unpack_3}
