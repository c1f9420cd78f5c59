"""Saying why writing failed, and what was kept."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from refold.basics.errors import DifferenceError, RefoldError, TransientError, VerificationError
from refold.storage.locate import Location
from refold.write.protocols import Destination, Staged


@contextmanager
def blaming_lost_work(stage: Staged) -> Iterator[None]:
    """Report a removed work folder or a lost connection in place of the failure that it caused."""
    try:
        yield
    except (OSError, RefoldError) as error:
        stage.require_intact()
        if isinstance(error, VerificationError) and isinstance(error.__cause__, TransientError):
            raise error.__cause__ from None
        raise


@contextmanager
def naming_output(name: str) -> Iterator[None]:
    """Say which output of a set was refused for its values."""
    try:
        yield
    except (DifferenceError, VerificationError) as error:
        error.args = (f"{name}: {error}",)
        raise


@contextmanager
def explaining_failures(name: Location, working: Sequence[Destination] = ()) -> Iterator[None]:
    """Turn a failure of the disk or the network into a refusal that says what was kept."""

    def kept_work() -> list[str]:
        texts = filter(None, (place.describe_kept_work() for place in working))
        return list(dict.fromkeys(line for text in texts for line in text.splitlines()))

    try:
        yield
    except KeyboardInterrupt as interrupt:
        for line in kept_work():
            interrupt.add_note(line)
        raise
    except (OSError, TransientError) as error:
        cause = str(error)
        if isinstance(error, OSError):
            cause = f"{os.fspath(name)}: cannot be written ({error.strerror})."
        raise RefoldError("\n".join([cause, *kept_work()])) from error
