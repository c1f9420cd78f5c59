"""MLX with a tuned BLAS. Its Linux wheel has the reference one, which is forty times slower."""

import ctypes
import os

from tests.support import oracles


def load_blas():
    """Call this before MLX is imported. The library comes with llama.cpp's x86 build."""
    if (path := oracles.LLAMA_CPP / "lib" / "libmkl_rt.so").exists():
        os.environ["MKL_THREADING_LAYER"] = "SEQUENTIAL"  # torch has brought another OpenMP
        ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
