"""The loops of MLX's types. `top` is the largest code, as a float."""

from typing import Any

import numpy as np

from refold.kernels.jit import inline, kernel
from refold.tensors.index import Array

_i32, _u64, _f32 = np.int32, np.uint64, np.float32
_LEAST_SCALE = _f32(1e-7)


@inline
def _ordered(word: Any) -> Any:
    """Maps a float's bits to an integer of the same order, and back. Integer loops vectorize."""
    return _i32(word ^ _i32(_i32(word >> _i32(31)) & _i32(0x7FFFFFFF)))


@kernel
def extremes(groups: Array) -> tuple[Array, Array]:
    """The least and the largest float32 of each group, from their bits."""
    lows, highs = np.empty(len(groups), _i32), np.empty(len(groups), _i32)
    for i in range(len(groups)):
        low, high = _i32(0x7FFFFFFF), _i32(-0x7FFFFFFF)
        for k in range(groups.shape[1]):
            key = _ordered(groups[i, k])
            low, high = min(low, key), max(high, key)
        lows[i], highs[i] = _ordered(low), _ordered(high)
    return lows.view(_f32), highs.view(_f32)


@kernel
def spanning_grids(lows: Array, highs: Array, top: Any) -> tuple[Array, Array]:
    """Scales and offsets that start at each group's peak, and have a level at zero."""
    scales, offsets = np.empty_like(lows), np.empty_like(lows)
    for i in range(len(lows)):
        step = max((highs[i] - lows[i]) / top, _LEAST_SCALE)
        rises = abs(lows[i]) > abs(highs[i])
        peak, step = (lows[i], step) if rises else (highs[i], -step)
        steps_to_zero = np.rint(peak / step)
        scales[i] = peak / steps_to_zero if steps_to_zero else step
        offsets[i] = peak if steps_to_zero else _f32(0)
    return scales, offsets


@inline
def nearest_code(steps: Any, top: Any) -> Any:
    steps = steps if steps > _f32(0) else _f32(0)  # a NaN too
    return np.rint(steps if steps < top else top)


@kernel
def affine_codes(groups: Array, scales: Array, offsets: Array, top: Any) -> Array:
    codes = np.empty(groups.shape, np.uint8)
    for i in range(len(groups)):
        scale, offset = scales[i], offsets[i]
        for k in range(groups.shape[1]):
            codes[i, k] = _i32(nearest_code((groups[i, k] - offset) / scale, top))
    return codes


@kernel
def e2m1_codes(steps: Array) -> Array:
    """A tie goes to the even code, and a negative value that rounds to zero keeps its sign."""
    codes = np.empty(len(steps), np.uint8)
    for i in range(len(steps)):
        size = abs(steps[i])
        code = _i32(size > _f32(0.25)) + _i32(size >= _f32(0.75)) + _i32(size > _f32(1.25))
        code += _i32(size >= _f32(1.75)) + _i32(size > _f32(2.5)) + _i32(size >= _f32(3.5))
        codes[i] = code + _i32(size > _f32(5)) + 8 * _i32(steps[i] < _f32(0))
    return codes


@kernel
def pack_nibbles(pairs: Array) -> Array:
    stream = np.empty(len(pairs), np.uint8)
    for i in range(len(pairs)):
        stream[i] = pairs[i] | pairs[i] >> 4
    return stream


@kernel
def pack_stream(octets: Array, width: int) -> Array:
    """Eight codes, a byte each, close up to `width` bytes."""
    stream, step = np.empty(len(octets) * width + 8, np.uint8), _u64(width)
    for i in range(len(octets)):
        word = octets[i]
        word = word & _u64(0x00FF00FF00FF00FF) | (word >> _u64(8) & _u64(0xFF00FF00FF00FF)) << step
        halves = word >> _u64(16) & _u64(0xFFFF0000FFFF)
        word = word & _u64(0xFFFF0000FFFF) | halves << _u64(2) * step
        word = word & _u64(0xFFFFFFFF) | word >> _u64(32) << _u64(4) * step
        for k in range(8):  # a fixed count makes it one store, whose end the next one covers
            stream[_u64(i) * step + _u64(k)] = word >> _u64(8 * k)
    return stream[:-8]


@kernel
def affine_values(codes: Array, scales: Array, offsets: Array) -> Array:
    values = np.empty(codes.shape, _f32)
    for i in range(len(codes)):
        scale, offset = scales[i], offsets[i]
        for k in range(codes.shape[1]):
            values[i, k] = _f32(codes[i, k]) * scale + offset
    return values


@kernel
def level_values(codes: Array, levels: Array, scales: Array) -> Array:
    values = np.empty(codes.shape, _f32)
    for i in range(len(codes)):
        for k in range(codes.shape[1]):
            values[i, k] = levels[codes[i, k]] * scales[i]
    return values
