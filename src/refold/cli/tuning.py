"""Settings of the whole process, which the program makes and the Python API leaves alone."""

import atexit
import ctypes
import gc
import os
import sys

_M_ARENA_MAX = -8


def tune_process() -> None:
    """Call this before NumPy is imported, and before any thread starts."""
    for variable in ("OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        os.environ.setdefault(variable, "1")  # refold has threads of its own
    # Imports and plans make many objects and no garbage, so frequent collections only cost time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # spares the collections that Python would run on its way out
    # With one heap for all threads, a buffer that one has freed serves the next tile of any other.
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "mallopt"):
        library.mallopt(_M_ARENA_MAX, 1)
