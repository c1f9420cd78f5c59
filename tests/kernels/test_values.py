"""Arithmetic in a kernel, against NumPy's."""

import operator

import numpy as np
import pytest

from refold.kernels import values
from refold.kernels.values import where
from tests.kernels.lanewise import apply, assert_same_floats

pytestmark = pytest.mark.usefixtures("each_processor")

_SIZES = [0, 1e-45, 1e-38, 0.1, 0.49999997, 0.5, 1.5, 2.5, 3, 2**22 + 0.5, 2**23 + 1, 3e38, np.inf]
FLOATS = np.array([*_SIZES, *np.negative(_SIZES), np.nan], np.float32)
INTS = np.array([0, 1, 2, 7, 31, 1000, 2**31 - 1, -1, -5, -(2**31)], np.int32)
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def pairs(first, second):
    return [side.ravel() for side in np.meshgrid(first, second)]


@pytest.mark.parametrize("operate", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_floats_follow_ieee(operate):
    def formula(a, b):
        return operate(operate(0.3, a), operate(b, 7))

    with np.errstate(all="ignore"):
        expected = formula(*pairs(FLOATS, FLOATS))
    assert_same_floats(apply(formula, np.float32, *pairs(FLOATS, FLOATS)), expected)


def test_a_product_is_rounded_before_it_is_added():
    a = np.full(3, 1 + 2**-12, np.float32)
    assert apply(lambda x: x * x - 1, np.float32, a).tolist() == [2**-11] * 3


@pytest.mark.parametrize("numbers", [FLOATS, INTS], ids=["floats", "ints"])
def test_comparisons_are_those_of_c(numbers):
    a, b = pairs(numbers, numbers)

    def all_six(a, b, choose=where):
        return sum(choose(compare(a, b), 1 << n, 0) for n, compare in enumerate(COMPARISONS))

    np.testing.assert_array_equal(apply(all_six, np.int32, a, b), all_six(a, b, np.where))


def test_integers_wrap_and_shift_and_divide_without_a_sign():
    def formula(a, b):
        return (a * 3 - b ^ ~a >> b) + (a // (b | 1) | a % 7 << b & 0xFF00FF00)

    a, b = pairs(INTS, np.array([1, 5, 31], np.int32))
    np.testing.assert_array_equal(
        apply(formula, np.uint32, a, b), formula(a.view("u4"), b.view("u4"))
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (abs, np.abs),
        (operator.neg, np.negative),
        (values.sqrt, np.sqrt),
        (values.rint, np.rint),
        (lambda x: values.with_sign_of(2, x), lambda x: np.copysign(2, x)),
        (lambda x: values.at_least(x, 1), lambda x: np.maximum(x, 1)),
        (lambda x: values.at_most(x, 1), lambda x: np.minimum(x, 1)),
        (lambda x: values.larger(x, 1), lambda x: np.fmax(x, 1)),
        (lambda x: values.smaller(x, 1), lambda x: np.fmin(x, 1)),
    ],
)
def test_functions_of_one_float(ours, theirs):
    with np.errstate(invalid="ignore"):
        assert_same_floats(apply(ours, np.float32, FLOATS), theirs(FLOATS))


def test_conversions_between_floats_and_integers():
    small = FLOATS[np.abs(FLOATS) < 2**22]
    np.testing.assert_array_equal(apply(values.rint_small, np.float32, small), np.rint(small))
    np.testing.assert_array_equal(apply(values.to_ints, np.int32, small), small.astype(np.int32))
    np.testing.assert_array_equal(apply(values.to_floats, np.float32, INTS), INTS.astype("f4"))
    np.testing.assert_array_equal(apply(values.to_bits, np.int32, FLOATS), FLOATS.view(np.int32))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, n: x if x > 0 else -x, "Use `where` or `when`"),
        (lambda x, n: x + n, "Convert one of them"),
        (lambda x, n: x + values.floats(1, width=8), "Convert one of them"),
        (lambda x, n: n, "Convert one of them"),
        (lambda x, n: n * 0.5, "0.5 is no i32"),
        (lambda x, n: n & 2**32, "is no i32"),
        (lambda x, n: x >> 1, "no lshr of"),
    ],
)
def test_a_mistake_is_an_error_while_tracing(mistake, message):
    with pytest.raises(TypeError, match=message):
        apply(mistake, np.float32, FLOATS[:10], INTS)
