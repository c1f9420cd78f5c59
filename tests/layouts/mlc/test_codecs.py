"""MLC's group quantization against vectors from MLC's own kernels, and against the formulas."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold.basics.errors import RefoldError
from refold.tensors.codecs.mlc_groups import Q3F16, Q4BF16, Q4F16, Q4F32
from refold.tensors.leaves import InMemory
from refold.tensors.packed import encode
from tests.layouts.mlc.mlc_reference import assert_same_arrays, dequantize, quantize

CODECS = {"q4f16_1": Q4F16, "q4f32_1": Q4F32, "q4bf16_1": Q4BF16, "q3f16_1": Q3F16}


def planes(values, scheme):
    packed = encode(InMemory(values), CODECS[scheme], "the matrix")
    return packed, {name: plane.array() for name, plane in packed.planes().items()}


def check(values, scheme):
    packed, ours = planes(values, scheme)
    words, scales = quantize(values, scheme)
    assert_same_arrays(ours, {"q_weight": words, "q_scale": scales})
    expected = dequantize(words, scales, values.shape[1], scheme).astype(np.float32)
    np.testing.assert_array_equal(packed.array(), expected)
    return expected


@pytest.mark.parametrize(
    ("scheme", "scale", "word"),
    [("q4f16_1", 1, 0xA066A88E), ("q4f32_1", 1, 0xA066A88E), ("q3f16_1", 7 / 3, 0x1B81391E)],
)
def test_vectors_from_mlc(scheme, scale, word):
    row = np.zeros((1, 80), np.float32)
    row[0, :8] = 7, 0.5, 1.5, 2.5, -0.5, -1.5, -7, 3
    _, ours = planes(row, scheme)
    assert (ours["q_scale"][0, 0], ours["q_weight"][0, 0]) == (np.float16(scale), word)
    assert ours["q_weight"][0, 4:8].tolist() == [0] * 4  # a group of zeros has the lowest code


@pytest.mark.parametrize("scheme", CODECS)
def test_typical_weights_match_bit_for_bit_within_the_stated_error(scheme):
    values = np.random.default_rng(0).normal(0, 0.02, (300, 1000)).astype(np.float32)
    error = np.linalg.norm(check(values, scheme) - values) / np.linalg.norm(values)
    assert CODECS[scheme].error / 2 < error < CODECS[scheme].error


@given(
    scheme=st.sampled_from(sorted(CODECS)),
    cols=st.integers(1, 130),
    exponent=st.integers(-30, 11),
    ties=st.booleans(),
)
def test_short_groups_ties_and_underflow(scheme, cols, exponent, ties):
    random = np.random.default_rng(cols)
    values = random.integers(-14, 15, (9, cols)) if ties else random.normal(size=(9, cols))
    check((values * 2.0**exponent).astype(np.float32), scheme)


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (65520, "too large")])
def test_values_that_float16_cannot_hold_are_refused(value, cause):
    with pytest.raises(RefoldError, match=f"the matrix: .*{cause}"):
        planes(np.full((2, 32), value, np.float32), "q4f16_1")
