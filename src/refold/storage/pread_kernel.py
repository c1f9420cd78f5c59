"""Many small positioned reads without the interpreter between them."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from refold.kernels.compiler import kernel
from refold.kernels.control import Run, call_c, index, repeat_while
from refold.kernels.memory import Buffer, scratch
from refold.kernels.values import Value, Variable

_LONGEST_ROW = 2**30  # bytes; Windows counts them in 32 bits


def read_rows(descriptor: int, offsets: NDArray[np.int64], out: NDArray[np.uint8]) -> int:
    """Fill rows of `out` until a read falls short, and return how many are whole."""
    assert len(offsets) == len(out)
    if out.shape[1] > _LONGEST_ROW:
        return 0
    if sys.platform == "win32":
        import msvcrt

        file, read = msvcrt.get_osfhandle(descriptor), _read_on_windows
    else:
        file, read = descriptor, _read_on_posix
    return _read_rows(_system_read(), file, np.ascontiguousarray(offsets), out, read=read)[0]


@cache
def _system_read() -> int:
    """Return the address of the system's function for a positioned read."""
    if sys.platform == "win32":
        function = ctypes.WinDLL("kernel32").ReadFile
    else:
        function = ctypes.CDLL(None).pread
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _read_on_posix(pread: Value, file: Value, row: Buffer, offset: Value) -> Value:
    return call_c(pread, file, row.raw.as_number(), row.size, offset)


def _read_on_windows(read_file: Value, file: Value, row: Buffer, offset: Value) -> Value:
    overlapped, count = scratch(np.int64, 4), scratch(np.uint32, 1)
    overlapped[Run(0, 4)] = 0
    overlapped[2] = offset
    count[0] = 0  # as it stays after a failure
    places = count.raw.as_number(), overlapped.raw.as_number()
    call_c(read_file, file, row.raw.as_number(), row.size, *places)
    return count[0]


@kernel
def _read_rows(
    function: Value, file: Value, offsets: Buffer, out: Buffer, *, read: Callable[..., Value]
) -> tuple[Value]:
    done, stop = Variable(index(0)), Variable(offsets.size)
    for _ in repeat_while(lambda: done < stop):
        whole = read(function, file, out.row(done), offsets[done]) == out.shape[1]
        stop.set(done, only=~whole)
        done.set(done + 1, only=whole)
    return (done,)
