"""What a job has to tell its user, and how its result differs from its source.

A difference has a name, which `--accept` takes. Code that finds one calls `mend` if another file
makes the engine compute the source, and otherwise `refuse`. A harmless one is not reported. One
that spares the usual use of a result is a `caveat`. A bare warning never speaks of a wrong result.
"""

from __future__ import annotations

import shlex
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Literal

from refold.basics.errors import DifferenceError, RefoldError, listed
from refold.tensors.tally import Tally

Level = Literal["lossy", "warning", "info", "open"]
Outcome = Literal["mended", "accepted", "refused", "edited", "caveat"]


class Notes:
    """Notes with the same text fold into one that lists its tensors."""

    def __init__(self, accept: Collection[str] = ()) -> None:
        self.accept = accept
        self._notes: dict[tuple[str, str], dict[str, None]] = {}
        self._names: dict[tuple[Outcome, str], None] = {}
        # Called with the counts of a finished run, before its output is published.
        self.after_run: list[Callable[[Tally], None]] = []

    def blank(self) -> Notes:
        """Return empty notes that accept the same differences, for a trial or another output."""
        return Notes(self.accept)

    def include(self, other: Notes) -> None:
        """Take in what other notes hold, such as those of work that several outputs share."""
        for key, tensors in other._notes.items():
            self._notes.setdefault(key, {}).update(tensors)
        self._names |= other._names

    def add(self, level: Level, text: str, tensor: str | None = None) -> None:
        self._add(level, text, tensor)

    def refuse(self, name: str, text: str, tensor: str | None = None) -> None:
        """Record a difference that nothing mends. `text` gives the cause, and what works instead.

        The caller goes on as if it were accepted, so that `require_accepted` can name them all.
        """
        accepted = name in self.accept
        self._names["accepted" if accepted else "refused", name] = None
        self._add("warning" if accepted else "refused", text, tensor)

    def mend(self, name: str, text: str) -> bool:
        """Return whether to make a mend that costs something, which `text` describes.

        `--accept` turns it off, and the caller then reports the difference to `refuse`.
        """
        if name not in self.accept:
            self.mended(name, f"{text} {_flags([name])} turns that off.")
        return name not in self.accept

    def mended(self, name: str, text: str) -> None:
        """Record a mend that costs nothing, and so cannot be turned off."""
        self._names["mended", name] = None
        self._add("info", text, None)

    def caveat(self, name: str, text: str, tensor: str | None = None) -> None:
        """Record a case in which a result that is otherwise right, and cannot be better, is not.

        That is another build or engine, a rare input, or a likely value that no file confirms.
        """
        self._names["caveat", name] = None
        self._add("warning", text, tensor)

    def edited(self, name: str) -> None:
        """Record that the user asked for another model than the source, by this flag or key."""
        self._names["edited", name] = None

    @property
    def has_differences(self) -> bool:
        return bool(self._names)

    def names(self, outcome: Outcome) -> list[str]:
        return [name for kind, name in self._names if kind == outcome]

    def texts(self, *levels: Level | Literal["refused"]) -> list[str]:
        return [whole for _, whole in self.with_openings(*levels)]

    def with_openings(self, *levels: Level | Literal["refused"]) -> list[tuple[str, str]]:
        """Return the text of each note, without its tensors and with them."""
        return [
            (text, f"{text}: {listed(tensors, 2)}" if tensors else text)
            for (kind, text), tensors in self._notes.items()
            if kind in levels
        ]

    def require_accepted(self) -> None:
        """Raise if any difference was neither mended nor accepted."""
        if names := self.names("refused"):
            remedy = f"To write it all the same, give {_flags(names)}"
            raise DifferenceError("\n".join([*self.texts("refused"), remedy]), names)

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        """Name the refused differences in an error that follows them, since they are its cause."""
        try:
            yield
        except (RefoldError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            if isinstance(error, DifferenceError) or not self.names("refused"):
                raise
            own = [str(error)] if isinstance(error, RefoldError) else []
            raise RefoldError("\n".join([*self.texts("refused"), *own])) from error

    def _add(self, level: str, text: str, tensor: str | None) -> None:
        tensors = self._notes.setdefault((level, text), {})
        if tensor is not None:
            tensors[tensor] = None


def _flags(names: Collection[str]) -> str:
    return " ".join(f"--accept {shlex.quote(name)}" for name in names)
