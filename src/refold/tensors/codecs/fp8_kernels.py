"""The loops that write block FP8."""

import numpy as np

from refold.kernels.compiler import kernel
from refold.kernels.control import loop, runs
from refold.kernels.lanes import fold
from refold.kernels.memory import Buffer
from refold.kernels.small_floats import to_e4m3
from refold.kernels.values import Value, Variable, ints, larger, smaller
from refold.tensors.arrays import bits
from refold.tensors.index import Array


def block_peaks(values: Array, down: int, across: int) -> Array:
    """Return the largest magnitude of each block of a float32 matrix."""
    rows, cols = values.shape
    peaks = np.zeros((-(-rows // down), -(-cols // across)), np.int32)
    _raise_peaks(bits(values), peaks, down, across)
    return peaks.view(np.float32)


@kernel
def _raise_peaks(words: Buffer, peaks: Buffer, down: Value, across: Value) -> None:
    """Raise each peak to its block's magnitudes, which compare as their bits do."""
    rows, cols = words.shape
    for row in loop(rows):
        line, own = words.row(row), peaks.row(row // down)
        for group in loop(own.size):
            peak = Variable(ints(own[group]))
            for run in runs(group * across, smaller((group + 1) * across, cols)):
                peak.set(larger(peak, line[run] & 0x7FFFFFFF))
            own[group] = fold(peak, larger)


@kernel
def round_to_e4m3(values: Buffer, gains: Buffer, codes: Buffer, *, side: int) -> None:
    """Fill `codes` with the values times the gain of their square block."""
    rows, cols = values.shape
    for row in loop(rows):
        line, out, own = values.row(row), codes.row(row), gains.row(row // side)
        for run in runs(cols):
            out[run] = to_e4m3(line[run] * own[run.start // side])
