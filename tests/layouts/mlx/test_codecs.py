"""MLX's types, against MLX's own quantizer and decoder."""

import numpy as np
import pytest

from refold.basics.errors import RefoldError
from refold.tensors.codec import BF16, F16, F32
from refold.tensors.codecs.mlx import types
from refold.tensors.leaves import InMemory
from refold.tensors.packed import Packed, encode
from tests.layouts.mlx.engine import mx, raw, to_mlx

AFFINE = [types.Form(bits, size) for bits in types.WIDTHS for size in types.GROUP_SIZES]
FORMS = [*AFFINE, *types.FLOAT_FORMS.values()]


def weights(precision, rows=96):
    """Rows of many sizes, and groups that are zero, constant, of one sign, or full of ties."""
    random = np.random.default_rng(0)
    values = random.standard_t(4, (rows, 384)) * np.geomspace(2e-4, 20, rows)[:, None]
    values[0, :128], values[1, :128], values[2] = 0, 0.37, np.abs(values[2])
    values[3], values[4] = random.integers(-24, 25, 384) / 4, -np.abs(values[50])
    return values.astype(precision.dtype)


def encoded(values, form, precision, importance=None):
    return encode(InMemory(values), types.encoder(form, precision), "w", importance)


@pytest.mark.parametrize("precision", [BF16, F16, F32], ids=lambda codec: codec.name)
@pytest.mark.parametrize("form", FORMS, ids=lambda f: f"{f.mode}-{f.bits}-{f.group_size}")
def test_bytes_and_values_are_those_of_mlx(form, precision):
    values = weights(precision)
    theirs = mx.quantize(to_mlx(values), **form.settings())
    tensor = encoded(values, form, precision)
    planes = types.stored_planes(tensor)
    for plane, expected in zip(planes.values(), theirs, strict=True):
        np.testing.assert_array_equal(plane.array().view(np.uint8).ravel(), raw(expected))
    wide = [t if t.dtype in (mx.uint8, mx.uint32) else t.astype(mx.float32) for t in theirs]
    expected = np.array(mx.dequantize(*wide, **form.settings(), dtype=mx.float32))
    stored = Packed(values.shape, types.stored_type(form, precision), planes)
    np.testing.assert_array_equal(stored.array(), expected)
    np.testing.assert_array_equal(tensor.array(), expected)


@pytest.mark.parametrize("form", AFFINE[::2], ids=lambda f: f"{f.bits}-{f.group_size}")
def test_the_search_lowers_the_weighted_error(form):
    values = weights(BF16)
    importance = np.random.default_rng(1).lognormal(0, 1.5, (1, 384)).astype(np.float32)
    importance[0, 128:256] = 0
    exact = values.astype(np.float32)
    plain, searched = (
        (np.square(encoded(values, form, BF16, each).array() - exact) * importance).sum(axis=1)
        for each in (None, importance)
    )
    assert np.median(searched[5:] / plain[5:]) < 0.7
    assert (searched <= plain * 1.001).all()
    some = encoded(values[70:73], form, BF16, importance).array()
    np.testing.assert_array_equal(some, encoded(values, form, BF16, importance).array()[70:73])


def test_values_that_a_type_would_clip_are_refused():
    with pytest.raises(RefoldError, match="too large for MLX_NVFP4"):
        encoded(np.full((1, 16), 3000, np.float32), types.FLOAT_FORMS["nvfp4"], F32).array()
