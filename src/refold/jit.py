"""How every hot loop is compiled. Import this only from a kernel module: numba loads slowly."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile without the GIL, cached on disk, with IEEE arithmetic in the order written."""
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return cast(_Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # no writable cache folder
        return cast(_Function, numba.njit(**options)(function))


def inline(function: _Function) -> _Function:
    """A piece of a kernel, expanded in place so that the loop around it can vectorize."""
    return cast(_Function, numba.njit(inline="always", error_model="numpy")(function))
