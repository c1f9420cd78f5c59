"""The loop that counts the floats at either end of a type's range."""

from typing import Any

import numpy as np
from llvmlite import ir

from refold.kernels.compiler import Kernel, host, once
from refold.kernels.memory import Pointer
from refold.kernels.values import INDEX, Value, Variable, loop
from refold.tensors.index import Array

_LANES = 32
_RUN = 2**15 * _LANES  # short enough for 16-bit counters, which fill a vector as the words do


def count_zeros_and_not_finite(words: Array, infinity: int) -> tuple[int, int]:
    """Count in a contiguous vector of the bits of floats, among which `infinity` is one."""
    whole = len(words) - len(words) % _LANES
    starts, kernel = range(0, whole, _RUN), _kernel(words.itemsize, infinity)
    counts = np.empty((len(starts), 2, _LANES), words.dtype)
    for start, out in zip(starts, counts, strict=True):
        kernel(words[start:], out, min(_RUN, whole - start) // _LANES)
    zeros, not_finite = counts.sum(axis=(0, 2)).tolist()
    rest = words[whole:]
    return zeros + int((rest << 1 == 0).sum()), not_finite + int((~rest & infinity == 0).sum())


@once
def _kernel(itemsize: int, infinity: int) -> Kernel:
    lanes = ir.VectorType(ir.IntType(8 * itemsize), _LANES)

    def emit(source: Any, out: Any, count: Any) -> None:
        zeros, not_finite = (Variable(Value(lanes(None))) for _ in range(2))
        for i in loop(Value(count)):
            word = Pointer(source)[i]
            zeros.set(zeros + 1, only=word << 1 == 0)
            not_finite.set(not_finite + 1, only=word & infinity == infinity)
        Pointer(out)[0], Pointer(out)[1] = zeros, not_finite

    return Kernel(emit, [lanes.as_pointer(), lanes.as_pointer(), INDEX], host())
