"""Turns a Python function into machine code that runs without the GIL.

LLVM is loaded by the first call, so a module of kernels is cheap to import.
"""

import ctypes
import struct
from collections.abc import Callable, Hashable, Mapping
from functools import cache, update_wrapper
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from refold.kernels.control import index
from refold.kernels.machine_code import load_kernel
from refold.kernels.memory import Buffer, Pointer
from refold.kernels.trace import BYTE, FLOAT, INDEX, Processor, Trace, Type, current, emit_result
from refold.kernels.values import Value

Argument = NDArray[Any] | float | np.number[Any] | None
_INTEGERS = (int, np.integer)
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)
_compiling = Lock()  # so that of the threads that want one kernel, only the first compiles it


class _Code(NamedTuple):
    function: Callable[..., None]
    arguments: struct.Struct
    results: type[ctypes.Array[ctypes.c_int64]]
    tables: ctypes.Array[ctypes.c_void_p]
    owners: tuple[object, ...]  # of the memory that it lies in and reads


class Kernel:
    """A function that is traced and compiled once for each kind of arguments.

    Positional arguments are the data: a contiguous array becomes a `Buffer`, an int or a float a
    single `Value`, and None stays None. Keyword arguments are passed as they are, and each set of
    them gets code of its own. A call returns the tuple of integers that the function does.

    Float operations stay in the order written, and are never fused.
    """

    def __init__(self, function: Callable[..., tuple[Value, ...] | None]) -> None:
        self._function = function
        self._compiled: dict[Hashable, _Code] = {}
        update_wrapper(self, function)

    def __call__(self, *arguments: Argument, **settings: Hashable) -> tuple[int, ...]:
        kinds: list[Hashable] = [host(), *settings.items()]
        numbers: list[object] = []
        for argument in arguments:
            if isinstance(argument, np.ndarray):
                if not argument.flags.c_contiguous:
                    raise ValueError("A kernel takes only contiguous arrays.")
                kinds.append((argument.dtype, argument.ndim))
                numbers += argument.ctypes.data, *argument.shape
            else:
                kinds.append(None if argument is None else isinstance(argument, _INTEGERS))
                numbers.append(0 if argument is None else argument)
        code = self._compiled.get(key := tuple(kinds))
        if code is None:
            with _compiling:
                code = self._compiled.get(key) or self._compile(arguments, settings)
                self._compiled[key] = code
        results = code.results()
        code.function(code.arguments.pack(*numbers), results, code.tables)
        return tuple(results)

    def _compile(self, arguments: tuple[Argument, ...], settings: Mapping[str, Hashable]) -> _Code:
        trace, parameters = Trace(host()), _Parameters()
        token = current.set(trace)
        try:
            results = self._function(*map(parameters.stand_in, arguments), **settings) or ()
            for place, result in enumerate(results):
                Pointer(INDEX, "%results")[place] = index(result)
        finally:
            current.reset(token)
        engine = load_kernel(trace.source(), trace.processor)
        function = _SIGNATURE(engine.get_function_address("kernel"))
        packing = struct.Struct(parameters.format)
        tables = (ctypes.c_void_p * len(trace.tables))(*(t.ctypes.data for t in trace.tables))
        owners = engine, trace.tables
        return _Code(function, packing, ctypes.c_int64 * len(results), tables, owners)


kernel = Kernel  # as a decorator


class _Parameters:
    """Reads a call's numbers from one block of memory, which Python fills faster than a stack."""

    def __init__(self) -> None:
        self.format = "="  # for `struct`

    def stand_in(self, argument: Argument) -> Buffer | Value | None:
        """Return what the traced function is given for the next argument."""
        if isinstance(argument, np.ndarray):
            address = emit_result(f"inttoptr {self._next(INDEX)} to ptr")
            return Buffer(argument.dtype, address, tuple(self._next(INDEX) for _ in argument.shape))
        value = self._next(INDEX if isinstance(argument, _INTEGERS) else FLOAT)
        return None if argument is None else value

    def _next(self, kind: Type) -> Value:
        place = Pointer(BYTE, "%arguments") + struct.calcsize(self.format)
        self.format += "q" if kind == INDEX else "f"
        return place.of(kind)[0]


@cache
def host() -> Processor:
    from llvmlite import binding

    try:
        return Processor(binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list the features of every processor
        return Processor(binding.get_host_cpu_name())
