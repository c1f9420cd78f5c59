"""The cache of compiled kernels, which may be absent, damaged or closed."""

import numpy as np
import pytest

from refold.kernels import machine_code
from refold.kernels.compiler import kernel
from refold.kernels.memory import table


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """An empty home, and a list that grows whenever LLVM compiles."""
    sources, compile_source = [], machine_code._compile

    def counted(source, machine):
        sources.append(source)
        return compile_source(source, machine)

    monkeypatch.setattr(machine_code, "_compile", counted)
    monkeypatch.setattr("pathlib.Path.home", lambda: tmp_path)
    return sources


def look_up(numbers, place, added=0):
    """Make a new kernel, as another process would."""
    return kernel(lambda place: (table(np.array(numbers))[place] + added,))(place)[0]


def test_the_same_code_is_compiled_once_and_reads_its_own_tables(compiled):
    assert (look_up([5, 6], 1), look_up([7, 8], 1), len(compiled)) == (6, 8, 1)
    assert (look_up([7, 8], 1, added=2), len(compiled)) == (10, 2)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", bytes.swapcase])
def test_a_damaged_file_is_replaced(compiled, tmp_path, damage):
    look_up([5, 6], 0)
    [path] = (tmp_path / ".cache/refold/kernels").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert (look_up([5, 6], 0), look_up([5, 6], 1), len(compiled)) == (5, 6, 2)


def test_one_kernel_is_not_taken_for_another(compiled, tmp_path):
    look_up([5], 0), look_up([5], 0, added=1)
    first, second = (tmp_path / ".cache/refold/kernels").iterdir()
    first.write_bytes(second.read_bytes())
    assert (look_up([5], 0), look_up([5], 0, added=1)) == (5, 6)


def test_a_home_that_cannot_be_written_stops_nothing(compiled, tmp_path):
    (tmp_path / ".cache").touch()
    assert (look_up([5, 6], 1), look_up([5, 6], 0), len(compiled)) == (6, 5, 2)
