"""The command line. A command imports its machinery when it runs, so that `inspect` starts fast."""

import ctypes
import gc
import os
import sys

# refold has threads of its own, and BLAS reads these once, when NumPy is imported.
for _variable in ("OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
    os.environ.setdefault(_variable, "1")

# Imports and plans make many objects and no garbage, so frequent collections only cost time.
gc.set_threshold(100_000)

# With one heap for all threads, a buffer that one has freed serves the next tile of any other.
_M_ARENA_MAX = -8
if sys.platform == "linux" and hasattr(_libc := ctypes.CDLL(None), "mallopt"):
    _libc.mallopt(_M_ARENA_MAX, 1)
