"""From LLVM's assembly language to machine code in this process, by way of the user's cache."""

from typing import Any

from refold.basics.user_cache import cached_bytes
from refold.kernels.trace import Processor

# The code is already vectorized and unrolled, so it needs few of LLVM's passes.
_PASSES = ("sroa", "instruction_combine")


def load_kernel(source: str, processor: Processor) -> Any:
    """Return LLVM's engine, which owns the machine code."""
    from llvmlite import __version__, binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(processor.name, processor.features, jit=True)
    head = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    key = f"{__version__} {binding.llvm_version_info} {_PASSES} {processor}\n{head}{source}"
    code = cached_bytes("kernels", key, lambda: _compile(head + source, machine))
    engine = binding.create_mcjit_compiler(binding.parse_assembly(head), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _compile(source: str, machine: Any) -> bytes:
    from llvmlite import binding

    module = binding.parse_assembly(source)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    return bytes(machine.emit_object(module))
