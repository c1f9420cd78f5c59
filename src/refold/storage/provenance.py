"""Which files a job rests on, so that it resumes only while they are unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Provenance = dict[str, str]  # a file's path or URL: what changes when the file does

_open: ContextVar[Provenance | None] = ContextVar("provenance", default=None)


def record(place: str, version: str) -> None:
    if (provenance := _open.get()) is not None:
        provenance[place] = version


@contextmanager
def recording() -> Iterator[Provenance]:
    """Every file that is opened inside the block."""
    provenance: Provenance = {}
    token = _open.set(provenance)
    try:
        yield provenance
    finally:
        _open.reset(token)
