"""Values to codes and back, for whole groups. Without a search, each step rounds as MLX's does."""

import numpy as np

from refold.tensors.arrays import bits, cast
from refold.tensors.codec import E2M1_VALUES, F8_E4M3, F32, Scalar
from refold.tensors.codecs.mlx import kernels
from refold.tensors.codecs.nearest import round_to
from refold.tensors.index import Array

_E4M3 = np.arange(256, dtype=np.uint8).view(F8_E4M3.dtype).astype(np.float32)
_LARGEST_E4M3, _TOP_E2M1 = np.float32(448), np.float32(6)
_EXPONENT_BIAS = 127


def affine_values(codes: Array, scales: Array, offsets: Array) -> Array:
    return kernels.decode_groups(
        codes, None, *(cast(a, F32.dtype).ravel() for a in (scales, offsets))
    )


def float_values(codes: Array, scales: Array, mode: str) -> Array:
    return kernels.decode_groups(codes, levels_of(mode), scale_values(scales, mode), None)


def levels_of(mode: str) -> Array:
    """Return the value of each code of a small float."""
    return _E4M3 if mode == "mxfp8" else E2M1_VALUES


def scale_values(scales: Array, mode: str) -> Array:
    if mode == "nvfp4":
        return np.asarray(_E4M3[scales.ravel()])
    with np.errstate(over="ignore"):
        return np.asarray(np.ldexp(np.float32(1), scales.ravel().astype(np.int32) - _EXPONENT_BIAS))


def round_affine(groups: Array, width: int) -> tuple[Array, Array, Array]:
    """Return codes, scales and offsets. The codes are for scales that are not yet rounded."""
    top = 2.0**width - 1
    scales, offsets = kernels.spanning_grids(*kernels.extremes(groups), top)
    return kernels.affine_codes(groups, scales, offsets, top), scales, offsets


def search_affine(
    values: Array, importance: Array, width: int, size: int, precision: Scalar
) -> tuple[Array, Array, Array]:
    """Return what `round_affine` does, with less weighted error wherever a search finds it."""
    from refold.tensors.codecs.mlx.search import search_grids, weighted_errors

    groups, top = values.reshape(-1, size), 2.0**width - 1
    weights = importance.reshape(-1, size)
    peaks = weights.max(axis=1, keepdims=True)  # columns that the text never used still count
    weights = np.where(peaks > 0, weights / np.maximum(peaks, 1e-37) + 1e-5, 1).astype(np.float32)
    lows, highs = kernels.extremes(groups)
    plain = kernels.spanning_grids(lows, highs, top)
    found = search_grids(groups, weights, lows, highs, top)
    grids = [[round_to(numbers, precision) for numbers in grid] for grid in (plain, found)]
    errors = [weighted_errors(groups, weights, scales, offsets, top) for scales, offsets in grids]
    scales, offsets = np.where(errors[1] < errors[0], grids[1], grids[0])
    return kernels.affine_codes(groups, scales, offsets, top), scales, offsets


def round_floats(groups: Array, mode: str, precision: Scalar) -> tuple[Array, Array]:
    """Return codes and scales. A power of two is rounded up, so that no value is clipped."""
    lows, highs = kernels.extremes(groups)
    peaks, reach = np.abs(np.maximum(-lows, highs)), _LARGEST_E4M3 if mode == "mxfp8" else _TOP_E2M1
    if mode == "nvfp4":
        scales = _to_e4m3(peaks / reach)
    else:
        fractions, exponents = np.frexp(round_to(peaks / reach, precision))
        exponents += _EXPONENT_BIAS - (fractions == 0.5)
        scales = np.where(fractions, exponents.clip(0, 2 * _EXPONENT_BIAS), 0).astype(np.uint8)
    factors = scale_values(scales, mode)
    steps = groups / np.where(factors == 0, np.float32(np.inf), factors)[:, None]
    return _to_e4m3(steps) if mode == "mxfp8" else kernels.e2m1_codes(steps.ravel()), scales


def _to_e4m3(values: Array) -> Array:
    return bits(values.clip(-_LARGEST_E4M3, _LARGEST_E4M3).astype(F8_E4M3.dtype))
