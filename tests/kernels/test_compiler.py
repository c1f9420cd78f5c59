"""Calling kernels, and what their code needs of a machine."""

import ctypes
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llvmlite import binding

from refold.kernels import values
from refold.kernels.compiler import kernel
from refold.kernels.control import call_c, index, lanes_in
from refold.kernels.memory import Pointer
from refold.kernels.trace import FLOAT, INDEX, Processor, Trace, current
from tests.support import oracles


def test_the_guides_example_runs():
    guide = (oracles.ROOT / "docs" / "contributing" / "kernels.md").read_text()
    [example] = re.findall("```python\n(.*?)```", guide, re.DOTALL)
    exec(example, {})


def test_code_is_made_once_for_each_kind_of_arguments():
    traced = []

    @kernel
    def fill(out, first, second, *, factor):
        traced.append((out.dtype.name, second is None, factor))
        out[0] = first * factor + (0 if second is None else second)

    def result(dtype, first, second=None, factor=2):
        out = np.zeros(1, dtype)
        fill(out, first, second, factor=factor)
        return out[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(result, ["i8"] * 8, range(8))) == list(range(0, 16, 2))
    assert result("i8", np.int32(-3)) == -6
    assert result("i8", 2**40, 1) == 2**41 + 1
    assert result("i8", 5, factor=3) == 15
    assert result("f4", 0.25) == result("f4", np.float32(0.25)) == 0.5
    assert traced == [
        ("int64", True, 2),
        ("int64", False, 2),
        ("int64", True, 3),
        ("float32", True, 2),
    ]


def test_arrays_that_a_kernel_would_misread_are_refused():
    first = kernel(lambda array: (array[0],))
    with pytest.raises(ValueError, match="contiguous"):
        first(np.arange(8)[::2])
    with pytest.raises(TypeError, match="no array of float64"):
        first(np.ones(8))


def test_calling_c():
    function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(
        lambda *digits: int("".join(map(str, digits)))
    )
    call = kernel(lambda address: (call_c(address, 1, 2, 3, 4, index(5)),))
    assert call(ctypes.cast(function, ctypes.c_void_p).value) == (12345,)


def test_llvm_is_loaded_only_by_a_call():
    code = (
        "import sys, refold.tensors.codecs.ggml.encoders.kernels; print('llvmlite' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def use_every_intrinsic():
    data = Pointer(FLOAT.lanes(16), "%arguments")
    x = values.rint(values.sqrt(abs(data[0]))) + values.rint_small(data[1])
    data[0] = values.multiply_add(x, values.with_sign_of(data[2], x), data[3])
    for lane in lanes_in(x > 0):
        words = data.of(INDEX)
        words[lane] = values.intrinsic("fshl", words[0], words[0], lane)
        words.prefetch()


@pytest.mark.parametrize(
    ("triple", "features"),
    [
        ("x86_64-pc-windows-msvc-elf", ""),
        ("x86_64-unknown-linux-gnu", "+sse4.1"),
        ("aarch64-unknown-linux-gnu", "+neon"),
        ("arm64-apple-darwin", ""),
    ],
)
def test_no_operation_needs_a_c_library(triple, features):
    trace = Trace(Processor("generic", features))
    token = current.set(trace)
    use_every_intrinsic()
    current.reset(token)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        target = binding.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip("This build of LLVM lacks that processor.")
    machine = target.create_target_machine("generic", features)
    assembly = machine.emit_assembly(binding.parse_assembly(trace.source()))
    assert "sqrt" in assembly
    assert not re.findall(r"^\s+(?:callq?|blr?)\s.*", assembly, re.MULTILINE)


def test_the_source_uses_no_other_intrinsic():
    used = {
        name
        for path in (oracles.ROOT / "src").rglob("*.py")
        for name in re.findall(r'\bintrinsic\(\s*"([^"]*)"', path.read_text(encoding="utf-8"))
    }
    assert used == {"fabs", "sqrt", "copysign", "rint", "fmuladd", "fshl"}
