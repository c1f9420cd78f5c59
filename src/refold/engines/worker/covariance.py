"""The covariance of a weight's inputs, and its factors."""

from typing import Any

import torch

from refold.engines.worker.importance import count_tokens

_STRIP = 256  # columns; only the strips of the lower triangle are multiplied
# The diagonal is raised by a share of itself and a share of its median. The mean would not do: a
# few inputs can be a thousand times the others. Both shares grow as tokens get few.
_OWN, _MEDIAN = 0.1, 0.3
_OWN_PER_COLUMN, _MEDIAN_PER_TOKEN = 0.5, 32


class Covariance:
    """Add the tokens, and then `damp` once."""

    def __init__(self, cols: int, device: torch.device) -> None:
        self._sums, self.tokens = torch.zeros(cols, cols, device=device), 0
        self._unit = 1.0  # the mean of the damped diagonal, which the factors are divided by
        self._factor: tuple[torch.Tensor, torch.Tensor] | None = None  # the last, after its order

    @property
    def diagonal(self) -> torch.Tensor:
        return self._sums.diagonal()

    def add(self, inputs: torch.Tensor) -> None:
        self.tokens += count_tokens(inputs)
        for start in range(0, inputs.shape[1], _STRIP):
            stop = start + _STRIP
            self._sums[start:stop, :stop].addmm_(inputs[:, start:stop].T, inputs[:, :stop])

    def damp(self) -> None:
        """Add damping to the diagonal.

        With no tokens this gives the identity, and so plain rounding.
        """
        sums, diagonal, tokens = self._sums, self.diagonal, max(self.tokens, 1)
        for start in range(_STRIP, len(sums), _STRIP):
            sums[:start, start : start + _STRIP] = sums[start : start + _STRIP, :start].T
        used = diagonal[diagonal > 0]
        median = used.median() if len(used) else 1.0
        diagonal *= 1 + _OWN + _OWN_PER_COLUMN * len(sums) / tokens
        diagonal += median * (_MEDIAN + _MEDIAN_PER_TOKEN / tokens)
        self._unit = float(diagonal.mean())

    def factor(self, order: Any) -> torch.Tensor:
        """Return the lower Cholesky factor, up to a scale, with the columns in this order."""
        order = torch.as_tensor(order, device=self._sums.device)
        if self._factor is None or not torch.equal(order, self._factor[0]):
            self._factor = None
            ordered = torch.empty_like(self._sums)
            for start in range(0, len(order), _STRIP):
                ordered[start : start + _STRIP] = self._sums[order[start : start + _STRIP]][
                    :, order
                ]
            ordered = ordered.div_(self._unit).T  # by columns, as LAPACK factors it in place
            self._factor = order, torch.linalg.cholesky(ordered, out=ordered)
        return self._factor[1]

    def solve(self, rows: torch.Tensor) -> torch.Tensor:
        """Return `rows` times the inverse, by the last factor."""
        assert self._factor
        order, lower = self._factor
        halfway = torch.linalg.solve_triangular(lower, rows[:, order].T, upper=False)
        solved = torch.linalg.solve_triangular(lower.T, halfway, upper=True).T
        return solved[:, order.argsort()].div_(self._unit)
