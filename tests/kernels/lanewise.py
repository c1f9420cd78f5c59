"""Runs a function of lanes over arrays."""

import numpy as np

from refold.kernels.compiler import kernel
from refold.kernels.control import runs


def apply(function, dtype, *arrays):
    @kernel
    def fill(out, *sources):
        for run in runs(out.size):
            out[run] = function(*(source[run] for source in sources))

    out = np.empty(len(arrays[0]), dtype)
    fill(out, *arrays)
    return out


def assert_same_floats(actual, expected):
    """Zeros must agree in their sign, and NaNs need not."""
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), ~numbers)
    np.testing.assert_array_equal(actual[numbers].view("u4"), expected[numbers].view("u4"))
