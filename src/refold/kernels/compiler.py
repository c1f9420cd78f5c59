"""Turns a traced function into machine code that Python can call without the GIL."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import cache, wraps
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numpy.typing import NDArray


class Processor(NamedTuple):
    """A processor to compile for, in LLVM's terms."""

    name: str
    features: str = ""

    @property
    def permute_width(self) -> int:
        """How many floats one instruction can rearrange by run-time indices, or 0."""
        features = self.features.split(",")
        return 16 if "+avx512f" in features else 8 if "+avx2" in features else 0


class Trace(NamedTuple):
    builder: Any
    processor: Processor
    tables: list[NDArray[Any]]  # which the code points into, so they must live as long


current: ContextVar[Trace] = ContextVar("trace")


@cache
def host() -> Processor:
    try:
        return Processor(binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list the features of every processor
        return Processor(binding.get_host_cpu_name())


class Kernel:
    """The code that `emit` gives for arguments of these LLVM types: pointers and 64-bit integers.

    Float operations stay in the order written, and are never fused.
    """

    def __init__(
        self, emit: Callable[..., None], arguments: Sequence[Any], processor: Processor
    ) -> None:
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), arguments), "kernel")
        trace = Trace(ir.IRBuilder(function.append_basic_block()), processor, [])
        token = current.set(trace)
        try:
            emit(*function.args)
        finally:
            current.reset(token)
        trace.builder.ret_void()
        self._tables, self._engine = trace.tables, _compiled(function.module, processor)
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))
        self._call = signature(self._engine.get_function_address("kernel"))

    def __call__(self, *arguments: NDArray[Any] | int) -> None:
        """Run the code. Arrays must be contiguous, and nothing checks their bounds."""
        self._call(*(a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments))


def once(build: Callable[..., Kernel]) -> Callable[..., Kernel]:
    """Keep each kernel that `build` returns. Of threads that ask together, only one compiles."""
    kept, compiling = cache(build), Lock()

    @wraps(build)
    def kernel(*key: Hashable) -> Kernel:
        with compiling:
            return kept(*key)

    return kernel


def _compiled(source: Any, processor: Processor) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(processor.name, processor.features, jit=True)
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    module = binding.parse_assembly(str(source), binding.create_context())
    module.verify()
    # The code is already vectorized and unrolled, so it needs few of LLVM's passes.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine
