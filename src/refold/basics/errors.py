"""The exceptions that refold raises on purpose."""

from collections.abc import Iterable


class RefoldError(Exception):
    """A job that cannot be done. The message gives the file or tensor, the cause and the remedy."""


class DifferenceError(RefoldError):
    """The result would differ from its source. `accept` has the names that `--accept` takes."""

    def __init__(self, message: str, accept: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.accept = list(accept)


class VerificationError(RefoldError):
    """`--verify` found that the written files differ from their source."""


class TransientError(RefoldError):
    """A lost connection or worker. The same job may succeed later."""


def listed(names: Iterable[object], most: int = 6) -> str:
    """Return the first few names, and how many more there are."""
    everything = [str(name)[:200] for name in names]
    shown = ", ".join(everything[:most])
    return shown if len(everything) <= most else f"{shown} and {len(everything) - most} more"
