"""W += scale * B A. BLAS would order each sum by the size of the tile, so this does not use it."""

from operator import add

import numpy as np

from refold.kernels.compiler import kernel
from refold.kernels.control import Run, loop, runs, when
from refold.kernels.lanes import fold
from refold.kernels.memory import Buffer
from refold.kernels.small_floats import from_bf16, to_bf16
from refold.kernels.values import LANES, Value, Variable, floats, from_bits, ints, smaller, to_bits
from refold.tensors.index import Array

STEP = 8  # the rank is padded to a multiple of this
_STRIP = 256  # columns at a time, so that their part of A stays in the cache


def add_product(words: Array, b: Array, a: Array, scale: np.float32) -> tuple[int, int]:
    """Update in place the bits of a contiguous matrix of float32 or bf16.

    Returns how many values have an update that is not zero, and for bf16 how many changed.
    """
    assert (len(b), b.shape[1], a.shape[1]) == (len(words), len(a), words.shape[1])
    panel = np.empty((_STRIP // LANES, len(a), LANES), np.float32)
    updated, changed = _add_product(words, b, a, float(scale), panel)
    return updated, changed


@kernel
def _add_product(
    words: Buffer, b: Buffer, a: Buffer, scale: Value, panel: Buffer
) -> tuple[Value, Value]:
    (rows, cols), rank = words.shape, a.shape[0]
    updated, changed = Variable(ints(0)), Variable(ints(0))

    def update(row: Value, run: Run, sums: Value) -> None:
        old, is_bf16 = words.row(row)[run], words.dtype.itemsize == 2
        # Unlike adding zero, subtracting it leaves a negative zero alone.
        value = (from_bf16 if is_bf16 else from_bits)(old) - (0 - sums * scale)
        words.row(row)[run] = new = (to_bf16 if is_bf16 else to_bits)(value)
        updated.set(updated + 1, only=(sums != 0) & run.mask)
        if is_bf16:
            changed.set(changed + 1, only=(new != old) & run.mask)

    for start in loop(0, cols, _STRIP):
        stop = smaller(start + _STRIP, cols)
        for k in loop(rank):  # A's own rows would evict each other
            for run in runs(start, stop):
                panel.row((run.start - start) // LANES)[Run(k * LANES)] = a.row(k)[run]
        for row in loop(0, rows, 2):  # two rows for each load of A
            other = smaller(row + 1, rows - 1)
            for run in runs(start, stop):
                first, second = _multiply(
                    [b.row(row), b.row(other)], panel.row((run.start - start) // LANES)
                )
                update(row, run, first)
                with when(other > row):
                    update(other, run, second)
    return fold(updated, add), fold(changed, add)


def _multiply(rows: list[Buffer], a: Buffer) -> list[Variable]:
    """Return each row of B times `LANES` columns of A, added up in trees of `STEP` terms."""
    sums = [Variable(floats(0)) for _ in rows]

    def add_up(k: Value, count: int) -> list[Value]:
        if count == 1:
            columns = a[Run(k * LANES)]
            return [row[k] * columns for row in rows]
        return list(map(add, add_up(k, count // 2), add_up(k + count // 2, count // 2)))

    for k in loop(0, a.shape[0], STEP):
        for held, tree in zip(sums, add_up(k, STEP), strict=True):
            held += tree
    return sums
