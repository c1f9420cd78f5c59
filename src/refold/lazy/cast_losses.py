"""Counting what a cast loses, and the values that were not finite before it."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from refold.lazy import tally
from refold.lazy.arrays import bits
from refold.lazy.codec import BF16, F16, F32
from refold.lazy.index import Array

OVERFLOW, UNDERFLOW, NOT_FINITE = "overflow", "underflow", "not finite"
_INFINITIES = {BF16.dtype: 0x7F80, F16.dtype: 0x7C00, F32.dtype: 0x7F800000}
_SMALL = 2**16  # below this many elements, loading a kernel costs more than it saves


def count_cast(name: str, before: Array, after: Array) -> None:
    """Tally the overflows and underflows of a cast, and the NaNs and infinities of its source."""
    zeros, not_finite = _zeros_and_not_finite(after)
    if not_finite or (zeros and _least(after) > _least(before)):
        old_zeros, old_not_finite = _zeros_and_not_finite(before)
        tally.count(UNDERFLOW, name, zeros - old_zeros)
        tally.count(OVERFLOW, name, not_finite - old_not_finite)
        tally.count(NOT_FINITE, name, old_not_finite)


def count_decoding(name: str, values: Array) -> None:
    """Tally decoded values that are not finite. Only a code or a scale can have made a NaN."""
    if not_finite := _zeros_and_not_finite(values)[1]:
        nans = int(np.count_nonzero(np.isnan(values)))
        tally.count(NOT_FINITE, name, nans)
        tally.count(OVERFLOW, name, not_finite - nans)


def _least(values: Array) -> float:
    limits: Callable[..., np.finfo[np.float32]] = ml_dtypes.finfo
    integers = values.dtype.kind in "iub"
    return 1.0 if integers else float(limits(values.dtype).smallest_subnormal)


def _zeros_and_not_finite(values: Array) -> tuple[int, int]:
    infinity = _INFINITIES.get(values.dtype)
    if infinity is None or values.size < _SMALL:
        with np.errstate(invalid="ignore"):
            zeros, finite = np.count_nonzero(values == 0), np.count_nonzero(np.isfinite(values))
        return int(zeros), values.size - int(finite)
    from refold.lazy.count_kernels import count_zeros_and_not_finite

    words = bits(values).ravel("K")
    word = words.dtype.type
    return count_zeros_and_not_finite(words, word(np.iinfo(word).max >> 1), word(infinity))
