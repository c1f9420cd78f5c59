"""refold's answers to the worker while it calibrates."""

from collections.abc import Sequence

import numpy as np

from refold.calibrate.output import Output, Part
from refold.calibrate.subject import Subject
from refold.engines.channel import Message
from refold.engines.worker_process import Handlers
from refold.tensors.codecs.feedback.rounding import Rounder, column_order
from refold.tensors.index import Array, pick, simplify_index


class Session:
    """The worker describes a weight, and then for each of its `parts` asks for the `order` of the
    columns, sends the covariance's `factor` in that order, and has bands of rows rounded.
    """

    def __init__(self, subject: Subject, outputs: Sequence[Output], threads: int) -> None:
        self._subject, self._outputs, self._threads = subject, outputs, threads
        self._waiting: list[Part] = []
        self._part: Part
        self._order: Array
        self._rounder: Rounder | None = None

    @property
    def handlers(self) -> Handlers:
        return {
            "parts": self._find_parts,
            "order": self._begin_part,
            "factor": self._take_factor,
            "round": self._round,
        }

    def _find_parts(self, output: int, **edges: Array) -> Message:
        weight = self._subject.place(**edges)
        self._waiting = list(self._outputs[output].parts_of(weight)) if weight else []
        self._outputs[output].reached.update(part.claim.entry.name for part in self._waiting)
        self._rounder = None
        return {"count": len(self._waiting)}

    def _begin_part(self, importance: Array) -> Message:
        self._part = part = self._waiting.pop(0)
        self._order, self._rounder = column_order(part.claim.grid, importance[part.own_cols]), None
        return {"order": part.own_cols[self._order], "rows": part.own_rows}

    def _take_factor(self, upper: Array) -> None:
        self._rounder = Rounder(self._part.claim.grid, self._order, upper.T)

    def _round(self, rows: Array | None = None, correction: Array | None = None) -> None:
        """Round some rows with their correction, or without `rows` the whole part as it is."""
        part = self._part
        assert self._rounder
        chosen = slice(None) if rows is None else np.searchsorted(part.own_rows, rows)
        if correction is not None:
            correction = pick(correction, 1, simplify_index(part.own_cols), 0)
            correction *= part.factors[chosen, None]
        part.claim.round(self._rounder, part.rows[chosen], correction, self._threads)
