"""Counting what a cast loses, and the values that were not finite before it."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from refold.tensors import tally
from refold.tensors.arrays import count_non_finite, zeros_and_not_finite
from refold.tensors.index import Array

OVERFLOW, UNDERFLOW, NOT_FINITE = "overflow", "underflow", "not finite"


def count_cast(name: str, before: Array, after: Array) -> None:
    """Tally the overflows and underflows of a cast, and the NaNs and infinities of its source."""
    zeros, not_finite = zeros_and_not_finite(after)
    if not_finite or (zeros and _least(after) > _least(before)):
        old_zeros, old_not_finite = zeros_and_not_finite(before)
        tally.count(UNDERFLOW, name, zeros - old_zeros)
        tally.count(OVERFLOW, name, not_finite - old_not_finite)
        tally.count(NOT_FINITE, name, old_not_finite)


def count_decoding(name: str, values: Array) -> None:
    """Tally decoded values that are not finite. Only a code or a scale can have made a NaN."""
    if not_finite := count_non_finite(values):
        nans = int(np.count_nonzero(np.isnan(values)))
        tally.count(NOT_FINITE, name, nans)
        tally.count(OVERFLOW, name, not_finite - nans)


def _least(values: Array) -> float:
    limits: Callable[..., np.finfo[np.float32]] = ml_dtypes.finfo
    integers = values.dtype.kind in "iub"
    return 1.0 if integers else float(limits(values.dtype).smallest_subnormal)
