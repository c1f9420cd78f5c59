"""Lazy tensors that are encoded with an importance for each column."""

import numpy as np
import pytest

from refold.basics.errors import RefoldError
from refold.tensors.codec import U8
from refold.tensors.codecs.ggml import codec_named, to_blocks
from refold.tensors.codecs.ggml.encoders import ENCODABLE, NEED_IMPORTANCE, USE_IMPORTANCE
from refold.tensors.leaves import InMemory
from refold.tensors.packed import encode
from tests.support import libggml

EXPERTS, ROWS, COLS = 11, 3, 512
RANDOM = np.random.default_rng(0)
STACK = RANDOM.normal(0, 0.02, (EXPERTS, ROWS, COLS)).astype(np.float32)
IMPORTANCE = RANDOM.lognormal(0, 1.5, (EXPERTS, COLS)).astype(np.float32)


def blocks(name, importance, values=STACK):
    return to_blocks(encode(InMemory(values), codec_named(name), "ffn_up", importance))


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "IQ3_XXS"])
def test_each_expert_has_its_own_importance_in_any_part_that_is_read(name):
    """Q4_0 weighs a value against its whole row, also where only some columns are wanted."""
    pairs = zip(STACK, IMPORTANCE, strict=True)
    expected = np.vstack([libggml.quantize(name, *pair) for pair in pairs])
    stored = blocks(name, IMPORTANCE)
    assert stored.array().tobytes() == expected.tobytes()
    rows, cols = np.array([31, 2, 3, 4, 17, 0]), range(20, 90)
    assert np.array_equal(stored.read(rows, cols, U8.dtype), expected[rows, 20:90])


@pytest.mark.parametrize("name", sorted(set(ENCODABLE) - set(USE_IMPORTANCE)))
def test_other_types_ignore_it_as_ggml_does(name):
    expected = libggml.quantize(name, STACK[0], IMPORTANCE[0])
    assert np.array_equal(libggml.quantize(name, STACK[0]), expected)
    assert np.array_equal(
        blocks(name, IMPORTANCE[:1], STACK[0]).array(), blocks(name, None, STACK[0]).array()
    )


@pytest.mark.parametrize("name", NEED_IMPORTANCE)
def test_a_type_that_needs_one_is_refused_without(name):
    with pytest.raises(RefoldError, match=f"ffn_up: {name} .* without an importance matrix"):
        blocks(name, None)


@pytest.mark.parametrize(
    ("importance", "cause"),
    [
        (IMPORTANCE[:, :256], "11 by 256 does not fit 33 rows of 512"),
        (IMPORTANCE[:2], "2 by 512 does not fit"),
        (-IMPORTANCE, "negative"),
        (IMPORTANCE * np.nan, "NaN"),
    ],
)
def test_an_unusable_one_is_refused_before_any_work(importance, cause):
    with pytest.raises(RefoldError, match=f"ffn_up: .*{cause}"):
        blocks("Q4_K", importance)


@pytest.mark.parametrize("name", sorted(set(ENCODABLE) - {"MXFP4"}))
def test_a_huge_value_is_never_stored_as_something_else(name):
    """ggml's sums overflow on some of these, and it then writes zeros or aborts."""
    for power in range(30, 128, 4):
        values = STACK[0].copy()
        values[1, 300] = (-1) ** (power // 4) * 2.0**power
        with pytest.raises(RefoldError, match=f"ffn_up: .*too large for {name}"):
            blocks(name, IMPORTANCE[:1], values).array()
