import contextlib
import errno
import itertools
import os

import pytest

import refold
from tests.layouts.codebook.conftest import precision, teacher, teacher_gguf  # noqa: F401
from tests.support import llama_cpp, oracles


def collect(model, path, *flags):
    """Of so few tokens that some experts see none."""
    text = path.with_name("text.txt")
    text.write_text("aaaa bbbb " * 20 + (oracles.ROOT / "pyproject.toml").read_text())
    sizes = ("-c", 32, "-b", 32, "--chunks", 2, "-t", 1, "-fit", "off", "--no-ppl")
    llama_cpp.run("llama-imatrix", "-m", model, "-f", text, "-o", path, *sizes, *flags)
    return path


@pytest.fixture(scope="session")
def imatrix(teacher_gguf):  # noqa: F811
    """llama-imatrix's own file for the teacher, with the head."""
    return collect(teacher_gguf, teacher_gguf.with_name("imatrix.gguf"), "--process-output")


@pytest.fixture(scope="session")
def old_imatrix(teacher_gguf):  # noqa: F811
    return collect(teacher_gguf, teacher_gguf.with_name("imatrix.dat"), "--output-format", "dat")


@pytest.fixture
def interrupt():
    """`with interrupt(after=12):` the disk is full once so many tiles are written."""

    @contextlib.contextmanager
    def full_disk(after):
        write, count = os.pwrite, itertools.count()

        def limited(*arguments):
            if next(count) >= after:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "pwrite", limited)
            with pytest.raises(refold.RefoldError, match="work so far is kept"):
                yield

    return full_disk
