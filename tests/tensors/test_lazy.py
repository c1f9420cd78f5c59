"""Lazy tensors against NumPy doing the same operations in memory."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refold.storage.blob import Blob
from refold.storage.local import LocalFile
from refold.tensors import arrays, ops
from refold.tensors.codec import F32, I32, BlockCodec, Plane
from refold.tensors.codecs.mxfp4 import MXFP4
from refold.tensors.index import simplify_index
from refold.tensors.leaves import InMemory, Stored
from refold.tensors.packed import Packed, encode


def stored(values):
    return Stored(Blob.holding(values.tobytes()), values.shape, I32)


def numbered(*shape, start=0):
    return np.arange(start, start + np.prod(shape), dtype=np.int32).reshape(shape)


def indexes(size):
    spans = st.tuples(st.integers(0, size - 1), st.integers(1, size), st.integers(1, 3))
    ranges = spans.map(lambda s: range(s[0], min(size, s[0] + s[1]), s[2]))
    lists = st.lists(st.integers(0, size - 1), min_size=1, max_size=size)
    return ranges | lists.map(lambda chosen: simplify_index(np.array(chosen)))


def random_step(draw, tensor, values):
    axis = draw(st.integers(0, 1))
    match draw(st.sampled_from(["take", "transpose", "concat", "reshape", "pad", "weave"])):
        case "take":
            index = draw(indexes(values.shape[axis]))
            return ops.take(tensor, axis, index), values.take(list(index), axis)
        case "transpose":
            return ops.transpose(tensor), values.T
        case "concat":
            other = numbered(*values.shape, start=draw(st.integers(10**4, 10**6)))
            return ops.concat([tensor, stored(other)], axis), np.concatenate([values, other], axis)
        case "reshape":
            rows = draw(st.sampled_from([n for n in range(1, 60) if values.size % n == 0]))
            return ops.reshape(tensor, (rows, values.size // rows)), values.reshape(rows, -1)
        case "pad":
            widths = [(0, 3 * (axis == side)) for side in (0, 1)]
            return ops.pad(tensor, axis, values.shape[axis] + 3), np.pad(values, widths)
    first, second = draw(indexes(len(values))), draw(indexes(len(values)))
    order = draw(indexes(len(first) + len(second)))
    woven = ops.weave([ops.take(tensor, 0, first), ops.take(tensor, 0, second)], order)
    return woven, values[[*first, *second]][list(order)]


@settings(max_examples=400)
@given(st.data())
def test_any_chain_of_operations_reads_as_numpy_does(data):
    values = numbered(data.draw(st.integers(1, 12)), data.draw(st.integers(1, 60)))
    tensor = stored(values)
    for _ in range(data.draw(st.integers(1, 5))):
        tensor, values = random_step(data.draw, tensor, values)
    assert tensor.shape == values.shape
    rows, cols = data.draw(indexes(tensor.rows)), data.draw(indexes(tensor.cols))
    part = tensor.read(rows, cols, I32.dtype)
    np.testing.assert_array_equal(part, values[np.ix_(list(rows), list(cols))])
    np.testing.assert_array_equal(tensor.array(), values)
    for where in ((rows, cols), (range(tensor.rows), range(tensor.cols))):
        if run := tensor.stored_run(*where):
            assert run.read() == values[np.ix_(*map(list, where))].tobytes()


def test_unfusing_and_fusing_again_is_the_source_itself():
    source = stored(numbered(3, 5, 8))
    order = np.arange(8).reshape(2, 4).T.ravel()
    experts = []
    for expert in map(ops.transpose, ops.unstack(source)):
        halves = [ops.take(expert, 0, range(start, 8, 2)) for start in (0, 1)]
        experts.append(ops.transpose(ops.weave(halves, order)))
    fused = ops.stack(experts)
    assert isinstance(fused, Stored)
    assert (fused.blob, fused.shape) == (source.blob, source.shape)


def test_a_strip_of_many_rows_is_gathered_from_a_file(tmp_path):
    values = numbered(1500, 200)
    values.tofile(tmp_path / "raw")
    tensor = Stored(Blob.of(LocalFile(tmp_path / "raw")), values.shape, I32)
    strip = ops.transpose(ops.take(tensor, 1, range(30, 110)))
    np.testing.assert_array_equal(strip.array(), values[:, 30:110].T)
    runs = np.r_[1200:1300, 0:70, 600:640]
    np.testing.assert_array_equal(ops.take(tensor, 0, runs).array(), values[runs])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32, np.int64])
def test_the_transpose_kernel_handles_ragged_edges(dtype):
    values = np.random.default_rng(0).integers(0, 250, (301, 523)).astype(dtype)
    np.testing.assert_array_equal(arrays.transpose(values), values.T)


FLOATS = [np.dtype(t) for t in (ml_dtypes.bfloat16, np.float16, np.float32)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [2**16 + 5, 2**22 + 37])
def test_zeros_and_values_that_are_not_finite_are_counted_to_the_end(dtype, size):
    least = ml_dtypes.finfo(dtype).smallest_subnormal
    kinds = np.array([0, -0.0, np.inf, -np.inf, np.nan, least, -1], dtype)
    chosen = np.random.default_rng(0).integers(0, len(kinds), size)
    expected = ((chosen < 2).sum(), ((chosen >= 2) & (chosen < 5)).sum())
    assert arrays.zeros_and_not_finite(kinds[chosen]) == expected
    assert arrays.zeros_and_not_finite(np.zeros(size, dtype)) == (size, 0)


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("source", FLOATS)
def test_cast_kernels_round_as_numpy_does(source, target):
    if source.itemsize == 2:
        values = np.arange(2**16, dtype=np.uint16).view(source)
    else:  # every upper half, with lower halves on and around the ties of both narrow types
        low = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
        values = (np.arange(2**16)[:, None] << 16 | low).astype(np.uint32).ravel().view(source)
    with np.errstate(all="ignore"):
        expected = values.astype(np.float32).astype(target)
        nan = np.isnan(expected)
        actual = arrays.cast(values, target)
        assert np.isnan(actual[nan]).all()
    np.testing.assert_array_equal(arrays.bits(actual)[~nan], arrays.bits(expected)[~nan])


class Squares(BlockCodec):
    """A codec with ragged blocks of 4 x 3 and no rounding."""

    def fits(self, cols):
        return True

    def spread(self, scales, shape):
        return np.kron(scales, np.ones((4, 3), np.float32))[: shape[0], : shape[1]]

    def decode(self, planes, shape, dtype):
        return planes["codes"] + self.spread(planes["least"], shape)

    def encode(self, values, plane):
        least = np.minimum.reduceat(values, np.arange(0, values.shape[0], 4), 0)
        least = np.minimum.reduceat(least, np.arange(0, values.shape[1], 3), 1)
        return least if plane == "least" else values - self.spread(least, values.shape)


SQUARES = Squares("SQUARES", 0.0, {"codes": Plane(F32, (1, 1)), "least": Plane(F32, (4, 3))})


@given(st.data())
def test_ragged_blocks_encode_and_decode_in_any_window(data):
    values = np.random.default_rng(0).permutation(140).reshape(10, 14).astype(np.float32)
    packed = encode(InMemory(values), SQUARES, "w")
    rows, cols = data.draw(indexes(10)), data.draw(indexes(14))
    window = np.ix_(list(rows), list(cols))
    np.testing.assert_array_equal(packed.read(rows, cols, F32.dtype), values[window])
    codes = packed.planes()["codes"].read(rows, cols, F32.dtype)
    np.testing.assert_array_equal(codes, SQUARES.encode(values, "codes")[window])


def test_packed_data_moves_packed_only_where_blocks_are_whole():
    values = np.random.default_rng(0).normal(size=(6, 128)).astype(np.float32)
    packed = encode(InMemory(values), MXFP4, "w")
    moved = ops.concat([ops.take(packed, 1, range(64, 128)), ops.take(packed, 1, range(32))], 1)
    moved = ops.take(moved, 0, np.array([4, 0, 3]))
    np.testing.assert_array_equal(Packed(moved.shape, MXFP4, moved.planes()).array(), moved.array())
    assert ops.take(packed, 1, range(16, 48)).planes() is None
    assert ops.transpose(packed).planes() is None
