"""How every hot loop is compiled. Import this only from a kernel module: numba loads slowly."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Loads a compiled kernel without first loading all that numba needs to compile one.

    That takes longer than importing numba, and no other thread can work meanwhile.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        context.refresh = lambda: None  # numba holds its compiler's lock here
        try:
            return super().load_overload(signature, context)
        finally:
            del context.refresh


def kernel(function: _Function) -> _Function:
    """Compile without the GIL, cached on disk, with IEEE arithmetic in the order written."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # no writable cache folder
        compiled._cache = _QuickCache(function)
    return cast(_Function, compiled)


def inline(function: _Function) -> _Function:
    """A piece of a kernel, expanded in place so that the loop around it can vectorize."""
    return cast(_Function, numba.njit(inline="always", error_model="numpy")(function))
