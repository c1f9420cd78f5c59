"""Casts and transposes of arrays in memory, on the fastest path that there is."""

import numpy as np

from refold.tensors.codec import BF16, F16, F32, DType
from refold.tensors.index import Array

_INFINITIES = {BF16.dtype: 0x7F80, F16.dtype: 0x7C00, F32.dtype: 0x7F800000}
_SMALL = 2**16  # below this many elements, loading a kernel costs more than it saves


def bits(values: Array) -> Array:
    """Return the same memory as unsigned integers."""
    return values.view(f"u{values.dtype.itemsize}")


def cast(values: Array, dtype: DType) -> Array:
    """Round to nearest even. A NaN stays a NaN, with the same bits whatever the array's size."""
    if values.dtype == dtype:
        return values
    if (values.dtype, dtype) == (BF16.dtype, F32.dtype):  # a shift, which needs no kernel
        return values.astype(dtype)
    in_kernel = values.dtype in _INFINITIES and dtype in _INFINITIES
    if not in_kernel or (values.size < _SMALL and not count_non_finite(values)):
        with np.errstate(all="ignore"):
            return values.astype(dtype)
    from refold.tensors.cast_kernels import copy_rounded

    out = np.empty(values.shape, dtype)
    copy_rounded(values.ravel(), out.ravel())
    return out


def count_non_finite(values: Array) -> int:
    infinity = _INFINITIES.get(values.dtype)
    if infinity is not None and values.size < _SMALL:
        return int(np.count_nonzero(bits(values) & infinity == infinity))
    return zeros_and_not_finite(values)[1]


def zeros_and_not_finite(values: Array) -> tuple[int, int]:
    """Count both in one pass."""
    infinity = _INFINITIES.get(values.dtype)
    if infinity is None or values.size < _SMALL:
        with np.errstate(invalid="ignore"):
            zeros, finite = np.count_nonzero(values == 0), np.count_nonzero(np.isfinite(values))
        return int(zeros), values.size - int(finite)
    from refold.tensors.count_kernels import count_zeros_and_not_finite

    return count_zeros_and_not_finite(bits(values).ravel("K"), infinity)


def transpose(values: Array) -> Array:
    if not _worth_a_kernel(values):
        return values.T
    out = np.empty(values.shape[::-1], values.dtype)
    copy_transposed(values, out)
    return out


def copy_transposed(values: Array, out: Array) -> None:
    """Do `out[:] = values.T`, where `out` may be some columns of a wider matrix."""
    if not _worth_a_kernel(values):
        out[:] = values.T
        return
    from refold.tensors.transpose_kernel import transpose_into

    if values.strides[1] != values.itemsize or values.strides[0] % values.itemsize:
        values = np.ascontiguousarray(values)
    transpose_into(bits(values), bits(out))


def _worth_a_kernel(values: Array) -> bool:
    return values.size >= _SMALL and min(values.shape) >= 8 and values.itemsize <= 8
