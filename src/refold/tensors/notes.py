"""What a job has to tell its user."""

from collections.abc import Callable
from typing import Literal

from refold.basics.errors import listed
from refold.tensors.tally import Tally

Level = Literal["lossy", "warning", "info", "open"]


class Notes:
    """Notes with the same text fold into one that lists its tensors."""

    def __init__(self) -> None:
        self._notes: dict[tuple[Level, str], dict[str, None]] = {}
        # Called with the counts of a finished run, to add the notes that depend on values.
        self.after_run: list[Callable[[Tally], None]] = []

    def add(self, level: Level, text: str, tensor: str | None = None) -> None:
        tensors = self._notes.setdefault((level, text), {})
        if tensor is not None:
            tensors[tensor] = None

    def texts(self, level: Level) -> list[str]:
        return [
            f"{text}: {listed(tensors, 2)}" if tensors else text
            for (kind, text), tensors in self._notes.items()
            if kind == level
        ]
