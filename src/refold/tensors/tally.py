"""Counts that only show while values are read, such as overflows in a cast."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Tally = Counter[tuple[str, str]]  # by (what was counted, tensor name)

_open: ContextVar[Tally | None] = ContextVar("tally", default=None)


def count(what: str, tensor: str, amount: int) -> None:
    """Add to this thread's tally, if it keeps one."""
    tally = _open.get()
    if tally is not None and amount:
        tally[what, tensor] += amount


@contextmanager
def counting() -> Iterator[Tally]:
    tally: Tally = Counter()
    token = _open.set(tally)
    try:
        yield tally
    finally:
        _open.reset(token)
