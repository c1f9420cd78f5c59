"""Many small positioned reads without the interpreter between them."""

import numpy as np
from numba import types
from numpy.typing import NDArray

from refold.kernels.jit import kernel

_pread = types.ExternalFunction(
    "pread", types.intp(types.intc, types.uintp, types.uintp, types.int64)
)


@kernel
def read_rows(descriptor: int, offsets: NDArray[np.int64], out: NDArray[np.uint8]) -> int:
    """Fill rows of `out` until a read falls short, and return how many are whole."""
    width = out.shape[1]
    for row in range(len(offsets)):
        address = np.uintp(out.ctypes.data) + np.uintp(row * width)
        if _pread(np.intc(descriptor), address, np.uintp(width), offsets[row]) != width:
            return row
    return len(offsets)
