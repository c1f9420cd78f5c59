"""Arrays, loops and lanes."""

import ctypes
import mmap
import sys
from operator import add

import ml_dtypes
import numpy as np
import pytest

from refold.kernels import lanes
from refold.kernels.compiler import host, kernel
from refold.kernels.control import Run, index, lanes_in, loop, runs, unrolled, when
from refold.kernels.memory import scratch, table
from refold.kernels.rows import (
    Selection,
    gather_rows,
    int_rows,
    least_of_each,
    load_rows,
    store_rows,
)
from refold.kernels.trace import BYTE
from refold.kernels.values import LANES, Variable, ints, to_ints, widen
from tests.kernels.lanewise import apply

TYPES = ["u1", "i1", "u2", "i2", "i4", "i8", "f4", "f2", ml_dtypes.bfloat16]


@kernel
def double(source, out):
    for run in runs(source.size):
        out[run] = source[run] * 2


@pytest.mark.usefixtures("each_processor")
@pytest.mark.parametrize("dtype", TYPES)
def test_runs_cover_any_length_and_write_nothing_beyond(dtype):
    for length in (0, 1, 15, 16, 17, 50):
        source, out = np.arange(length).astype(dtype), np.full(length + 20, 7, dtype)
        double(source, out[:length])
        assert out.tolist() == [*range(0, 2 * length, 2), *[7] * 20]


@pytest.mark.skipif(sys.platform == "win32", reason="It needs mprotect.")
def test_a_short_run_reads_nothing_beyond():
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    second = ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(second, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    source, out = pages[mmap.PAGESIZE - 19 : mmap.PAGESIZE], np.empty(19, np.uint8)
    source[:] = 3
    double(source, out)
    assert out.tolist() == [6] * 19


@pytest.mark.parametrize(("dtype", "value"), [("u1", 255), ("i1", -1), ("u2", 65535), ("i2", -1)])
def test_narrow_integers_keep_their_value(dtype, value):
    source = np.full(20, value, dtype)
    assert apply(lambda x: x, np.int32, source).tolist() == [value] * 20
    assert kernel(lambda array: (array[3],))(source) == (value,)


def test_the_spare_lanes_of_a_short_run_are_zeros_outside_its_mask():
    @kernel
    def count(source):
        zeros, filled = Variable(ints(0)), Variable(ints(0))
        for run in runs(2, source.size):
            zeros += widen(source[run] == 0)
            filled += widen(run.mask)
        return lanes.fold(zeros, add), lanes.fold(filled, add)

    assert count(np.ones(39, np.float32)) == (11, 37)


def test_rows_of_an_array_of_three_axes():
    last = kernel(lambda array, i, j: (array.row(i).row(j)[array.shape[2] - 1], array.row(i).size))
    assert last(np.arange(2 * 3 * 5).reshape(2, 3, 5), 1, 1) == (24, 15)


@pytest.mark.parametrize(("first", "stop"), [(0, 0), (3, 4), (-2, 9), (5, 23)])
def test_loops_and_branches(first, stop):
    @kernel
    def add_up(first, stop):
        stepped, every, odd = (Variable(index(0)) for _ in range(3))
        for i in loop(first, stop, 3):
            stepped += i
        for i in unrolled(first, stop, times=4):
            every += i
            with when(i & 1 == 1):
                odd += i
        return stepped, every, odd

    numbers = range(first, stop)
    assert add_up(first, stop) == (
        sum(numbers[::3]),
        sum(numbers),
        sum(n for n in numbers if n % 2),
    )


def test_the_lanes_of_a_mask_come_in_order():
    @kernel
    def find(source, out):
        count = Variable(index(0))
        for lane in lanes_in(source[Run(0)] > 0):
            out[count] = lane
            count += 1
        return count, lanes.any_lane(source[Run(0)] > 1)

    source, out = np.zeros(LANES, np.int32), np.zeros(LANES, np.int32)
    assert find(source, out) == (0, 0)
    source[[0, 6, 15]] = 2
    assert (find(source, out), out[:3].tolist()) == ((3, 1), [0, 6, 15])


def test_a_selection_lists_the_true_lanes_of_all_rows():
    @kernel
    def find(source, out):
        selection, count = Selection(3), Variable(index(0))
        selection.select(lambda row: source.row(row)[Run(0)] > 0)
        for place in selection:
            out[count] = place
            count += 1
        return (count,)

    for share in (0, 0.4, 1):
        source = (np.random.default_rng(0).random((3, LANES)) < share).astype(np.int32)
        [count] = find(source, out := np.empty(source.size, np.int32))
        np.testing.assert_array_equal(out[:count], np.flatnonzero(source))


def test_gathering_from_a_table_and_from_scratch():
    def look_up_twice(places):
        spare = scratch(np.uint8, 2, LANES)
        spare.row(1)[Run(0)] = table(np.arange(100, 116)).gather(places)
        return spare.row(1).gather(15 - places)

    places = np.random.default_rng(0).permutation(16).astype(np.int32)
    np.testing.assert_array_equal(apply(look_up_twice, "i4", places), 100 + places[15 - places])


def test_looking_up_sixteen_floats():
    if not host().permute_width:
        pytest.skip("This processor does not permute.")
    numbers, places = np.linspace(-2, 5.5, 16), np.arange(40, dtype=np.int32) * 7 % 16
    found = apply(lambda at: lanes.look_up(list(numbers), at), np.float32, places)
    np.testing.assert_array_equal(found, numbers[places])


@pytest.mark.usefixtures("each_processor")
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_blocks_go_into_lanes_and_back(dtype):
    @kernel
    def move(source, starts, loaded, gathered, stored):
        rows, others = load_rows(source, 12, 8), gather_rows(source, starts[Run(0)], 8)
        words = int_rows(8)
        for i in loop(8):
            loaded.row(i)[Run(0)], gathered.row(i)[Run(0)] = rows[i], others[i]
            words[i] = to_ints(rows[i])
        store_rows(stored.raw.of(BYTE), 28, words)

    source, stored = np.arange(LANES * 12).reshape(LANES, 12), np.zeros(LANES * 7 + 4, np.int32)
    loaded, gathered = np.empty((2, 8, LANES), np.float32)
    move(source.astype(dtype), source[:, 2].astype(np.int32), loaded, gathered, stored)
    np.testing.assert_array_equal(loaded, source[:, :8].T)
    np.testing.assert_array_equal(gathered, source[:, 2:10].T)
    np.testing.assert_array_equal(stored[:-4], source[:, :7].ravel())


@pytest.mark.parametrize("width", [8, 16])
def test_the_first_least_key_of_each_row_wins(width):
    @kernel
    def choose(keys, items, out):
        both = int_rows(LANES, width), int_rows(LANES, width)
        for row in loop(LANES):
            both[0][row], both[1][row] = (a.row(row)[Run(0, width)] for a in (keys, items))
        out[Run(0)] = least_of_each(*both)

    keys = np.random.default_rng(0).integers(0, 6, (LANES, width), np.int32)
    items, out = np.arange(LANES * width, dtype=np.int32).reshape(LANES, -1), np.empty(LANES, "i4")
    choose(keys, items, out)
    np.testing.assert_array_equal(out, items[range(LANES), keys.argmin(axis=1)])
