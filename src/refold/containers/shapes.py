"""Checks on the numbers that an untrusted header gives."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from refold.basics import limits
from refold.basics.errors import RefoldError
from refold.tensors.tensor import Shape


def checked_shape(sizes: object, where: str) -> Shape:
    if (
        isinstance(sizes, (list, tuple))
        and len(sizes) <= limits.DIMENSIONS
        and all(type(size) is int and size >= 0 for size in sizes)
        and math.prod(filter(None, sizes)) < 2**56
    ):
        return tuple(sizes)
    raise RefoldError(f"{where}: its shape is damaged.")


@contextmanager
def trusting(file: str, what: str) -> Iterator[None]:
    """Inside, a parsed file is taken to have the structure of `what`. If not, it is refused."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise RefoldError(f"{file}: damaged, or not {what}.") from error
