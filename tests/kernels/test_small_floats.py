"""Rounding to narrow floats, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

from refold.kernels import small_floats
from refold.kernels.values import to_bits
from tests.kernels.lanewise import apply, assert_same_floats

pytestmark = pytest.mark.usefixtures("each_processor")

# Every upper half, with lower halves on and around the ties.
_LOW = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
ANY = (np.arange(2**16)[:, None] << 16 | _LOW).astype(np.uint32).ravel().view(np.float32)


@pytest.mark.parametrize(
    ("encode", "dtype", "limit"),
    [
        (small_floats.to_bf16, ml_dtypes.bfloat16, np.inf),
        (small_floats.to_f16, np.float16, np.inf),
        (small_floats.to_e4m3, ml_dtypes.float8_e4m3fn, 464),
        (lambda x: small_floats.to_e2m1(x, to_bits(x) < 0), ml_dtypes.float4_e2m1fn, np.inf),
    ],
    ids=["bf16", "f16", "e4m3", "e2m1"],
)
def test_rounding_is_to_the_nearest_with_ties_to_even(encode, dtype, limit):
    with np.errstate(all="ignore"):
        values = ANY[np.abs(ANY) <= limit]
        expected = values.astype(dtype).view(f"u{np.dtype(dtype).itemsize}")
    np.testing.assert_array_equal(apply(encode, np.int32, values), expected)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_halves_are_read_exactly_and_a_nan_stays_one(dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        assert_same_floats(apply(lambda x: x, np.float32, halves), halves.astype(np.float32))
        assert np.isnan(apply(lambda x: x, dtype, ANY[np.isnan(ANY)])).all()
