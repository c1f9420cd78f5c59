"""The command line."""

import os

# refold has threads of its own, and BLAS reads these once, when NumPy is imported.
for _variable in ("OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
    os.environ.setdefault(_variable, "1")
