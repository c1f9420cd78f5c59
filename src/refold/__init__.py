"""Convert, reshard and verify LLM checkpoints.

The names in `__all__` are the whole public API. Every submodule is private and may change.
"""

from refold.api.convert import convert
from refold.api.open import LazyTensor, Weights, open  # noqa: A004
from refold.conversion.report import ConvertReport
from refold.errors import RefoldError

__all__ = ["ConvertReport", "LazyTensor", "RefoldError", "Weights", "convert", "open"]
