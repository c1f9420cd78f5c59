"""The command line. A command imports its machinery when it runs, so that `inspect` starts fast."""

import gc
import os

# refold has threads of its own, and BLAS reads these once, when NumPy is imported.
for _variable in ("OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
    os.environ.setdefault(_variable, "1")

# Imports and plans make many objects and no garbage, so frequent collections only cost time.
gc.set_threshold(100_000)
