"""Matrices that are ordinary or hard for an encoder, and importances for their columns."""

import ml_dtypes
import numpy as np

COLS = 256
POWERS = 2.0 ** np.arange(-149, 128)[:, None]  # every one that a float32 holds
LARGEST = float(np.finfo(np.float32).max)


def weights(random):
    return random.normal(0, 0.02, (600, COLS))


def bf16_weights(random):
    """Few distinct values, so that candidates tie."""
    return random.standard_t(3, (600, COLS)).astype(ml_dtypes.bfloat16) * 2.0**-6


def zeros(random):
    signed = random.choice([0.0, -0.0], (8, COLS))
    some_parts = random.normal(size=(64, COLS)) * random.integers(0, 2, (64, 16)).repeat(16, 1)
    return np.vstack([np.zeros((1, COLS)), -np.zeros((1, COLS)), signed, some_parts])


def constant(random):
    whole = np.vstack([POWERS * 1.37, POWERS * -1.37]).repeat(COLS, 1)
    return np.vstack([whole, random.normal(size=(64, 8)).repeat(32, 1)])


def nearly_constant(random):
    base = random.normal(size=(300, 1)) * 10.0 ** random.integers(-6, 6, (300, 1))
    return base * (
        1 + random.integers(-2, 3, (300, COLS)) * 2.0 ** random.integers(-23, -8, (300, 1))
    )


def tiny_to_huge(random):
    scales = POWERS.repeat(4, 0)
    return random.normal(size=(len(scales), COLS)) * scales


def one_sign(random):
    values = np.abs(random.normal(size=(len(POWERS), COLS))) * POWERS
    return np.vstack([values, -values, values + 3 * POWERS, -values - 3 * POWERS])


def one_outlier(random):
    sizes = np.vstack([POWERS, -POWERS, POWERS, -POWERS])
    values = random.normal(0, 0.02, (len(sizes), COLS))
    values[len(sizes) // 2 :] = 0
    np.put_along_axis(values, random.integers(COLS, size=sizes.shape), sizes, axis=1)
    return values


def uneven_parts(random):
    """Most sub-blocks get a stored scale of 0, and keep the levels of the search."""
    return random.normal(size=(300, COLS)) * 10.0 ** random.integers(-6, 2, (300, 8)).repeat(32, 1)


def halfway(random):
    """Values that fall between two levels, with extremes of both signs."""
    tops = np.array([1, 2, 3, 4, 6, 8, 15, 16, 31, 32, 127]).repeat(16)[:, None]
    return random.integers(-4 * tops, 4 * tops + 1, (len(tops), COLS)) / 4


def just_below_powers(random):
    """MXFP4's logarithm rounds up here, and a float16 scale carries into its exponent."""
    steps = np.array([1, 2, 3, 8, 20, 50, 2**12, 2**12 + 1]).repeat(32)
    return POWERS * (1 - steps * 2.0**-24) * random.choice([1, -0.3], (len(POWERS), COLS))


def any_bits(random):
    return np.nan_to_num(random.integers(2**32, size=(300, COLS), dtype=np.uint32).view(np.float32))


CASES = [
    *(weights, bf16_weights, zeros, constant, nearly_constant, tiny_to_huge, one_sign),
    *(one_outlier, uneven_parts, halfway, just_below_powers, any_bits),
]


def made(case, seed=0):
    return np.clip(case(np.random.default_rng(seed)), -LARGEST, LARGEST).astype(np.float32)


def importances(cols):
    """One as llama-imatrix measures it, and one with columns and a sub-block that saw no data."""
    random = np.random.default_rng(1)
    measured = random.lognormal(0, 1.5, cols).astype(np.float32)
    holes = measured * (random.random(cols) < 0.7)
    holes[32:64] = 0
    return measured, holes
