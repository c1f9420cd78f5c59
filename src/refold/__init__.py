"""Convert, reshard and verify LLM checkpoints.

The names in `__all__` are the whole public API. Every submodule is private and may change.
"""

TYPE_CHECKING = False  # not typing's: until this module has loaded, Ctrl-C prints a traceback

if TYPE_CHECKING:
    from refold.api.convert import convert
    from refold.api.diff import diff
    from refold.api.imatrix import imatrix
    from refold.api.open import open  # noqa: A004
    from refold.api.weights import LazyTensor, Weights
    from refold.basics.errors import RefoldError
    from refold.compare.report import DiffReport
    from refold.write.report import ConvertReport, ImatrixReport

__all__ = [
    "ConvertReport",
    "DiffReport",
    "ImatrixReport",
    "LazyTensor",
    "RefoldError",
    "Weights",
    "convert",
    "diff",
    "imatrix",
    "open",
]

# Imported on first use, so that the command line can prepare NumPy and start fast.
_HOMES = {
    "RefoldError": "basics.errors",
    "convert": "api.convert",
    "diff": "api.diff",
    "imatrix": "api.imatrix",
    "open": "api.open",
    "LazyTensor": "api.weights",
    "Weights": "api.weights",
    "ConvertReport": "write.report",
    "ImatrixReport": "write.report",
    "DiffReport": "compare.report",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        import importlib

        if name not in _HOMES:
            raise AttributeError(f"module 'refold' has no attribute {name!r}")
        return getattr(importlib.import_module(f"refold.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
