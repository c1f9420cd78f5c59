"""Every encoder gives libggml-base's bytes."""

import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from refold.codecs.ggml import block_size, codec_named, to_blocks
from refold.codecs.ggml.encoders import ENCODABLE, count_overflows, encode_blocks
from refold.codecs.ggml.encoders.mxfp4 import GGML_MXFP4
from refold.codecs.mxfp4 import MXFP4
from refold.errors import RefoldError
from refold.lazy.leaves import InMemory
from refold.lazy.packed import encode
from tests.support import libggml

COLS = 256
POWERS = 2.0 ** np.arange(-149, 128)[:, None]  # every one that a float32 holds
LARGEST = float(np.finfo(np.float32).max)


def weights(random):
    return random.normal(0, 0.02, (1500, COLS))


def bf16_weights(random):
    """Few distinct values, so that candidates tie."""
    return random.standard_t(3, (1500, COLS)).astype(ml_dtypes.bfloat16) * 2.0**-6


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


def decoded(name, encoded):
    with np.errstate(all="ignore"):
        return quants.dequantize(encoded, GGMLQuantizationType[name])


@pytest.mark.parametrize("name", ENCODABLE)
def test_bytes_equal_ggmls(name):
    for case in CASES:
        values = made(case)
        wrong = (encode_blocks(name, values) != libggml.quantize(name, values)).any(axis=1)
        assert not wrong.any(), (case.__name__, np.flatnonzero(wrong))


@pytest.mark.parametrize("name", ENCODABLE)
def test_any_number_of_blocks(name):
    """The kernels take a fixed number of blocks at once."""
    block = block_size(codec_named(name))[0]
    values = made(weights).ravel()
    for rows, blocks in ((1, 1), (1, 15), (2, 8), (17, 1), (7, 9)):
        matrix = values[: rows * blocks * block].reshape(rows, -1)
        assert np.array_equal(encode_blocks(name, matrix), libggml.quantize(name, matrix))


@pytest.mark.parametrize("name", sorted(set(ENCODABLE) - {"MXFP4"}))
def test_overflows_are_the_blocks_that_no_longer_decode(name):
    encoded = encode_blocks(name, made(tiny_to_huge))
    lost = np.count_nonzero(~np.isfinite(decoded(name, encoded)))
    assert count_overflows(name, encoded) == lost > 0
    assert count_overflows(name, encode_blocks(name, made(weights))) == 0


def test_mxfp4_tensor_is_stored_with_ggmls_rounding():
    values = made(halfway).reshape(11, 16, COLS)
    expected = libggml.quantize("MXFP4", values.reshape(-1, COLS))
    packed = encode(InMemory(values), GGML_MXFP4, "experts")
    assert packed.codec == MXFP4
    assert to_blocks(packed).array().tobytes() == expected.tobytes()
    assert np.array_equal(packed.array().reshape(-1, COLS), decoded("MXFP4", expected))
    assert not np.array_equal(packed.array(), encode(InMemory(values), MXFP4, "experts").array())


@pytest.mark.parametrize(
    ("bad", "cause"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity"), (1e9, "large")]
)
def test_value_that_cannot_be_stored_is_refused_by_name(bad, cause):
    values = made(weights)[:4]
    values[3, 77] = bad
    with pytest.raises(RefoldError, match=f"ffn_up.*{cause}"):
        to_blocks(encode(InMemory(values), codec_named("q4_k"), "ffn_up")).array()
