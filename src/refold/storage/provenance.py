"""Which files a job rests on, so that it resumes only while they are unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from refold.storage.read_log import ReadLog


@dataclass
class Provenance:
    """Its keys are paths and URLs.

    Another version means other bytes. Another stamp only may: `cp -p` gives a local file a new one
    and can keep its version, but so do `chmod` and a hard link. `reads` tells these apart.
    """

    versions: dict[str, str] = field(default_factory=dict)
    stamps: dict[str, str] = field(default_factory=dict)
    reads: ReadLog | None = None


_open: ContextVar[Provenance | None] = ContextVar("provenance", default=None)


def current() -> Provenance:
    """Return where a file that is opened now records itself."""
    return _open.get() or Provenance()


@contextmanager
def recording(reads: ReadLog | None = None) -> Iterator[Provenance]:
    """Record each file that is opened in the block. A local one logs all its reads in `reads`."""
    provenance = Provenance(reads=reads)
    token = _open.set(provenance)
    try:
        yield provenance
    finally:
        _open.reset(token)
