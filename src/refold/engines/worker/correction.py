"""Moving a weight so that it makes up for the errors of the weights before it.

The source gives a weight `W` the inputs `X`, and the rounded model gives it `X̃`. Its outputs then
miss their aim by `E = (X - X̃) Wᵀ`. The least-squares answer is to add `Eᵀ X̃ H⁻¹` to it, where `H`
is the damped covariance of `X̃`. A weight whose outputs go into the residual stream also takes on
that stream's error, and counts each token relative to the stream's size, as the next norm does.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from refold.engines.worker.covariance import Covariance
from refold.engines.worker.lazy import Lazy
from refold.engines.worker.runs import require_finite
from refold.engines.worker.streams import Stream

_TRIED_ROWS = 1024  # on which held-back tokens judge a correction


class Sample(NamedTuple):
    inputs: torch.Tensor  # in the rounded model
    errors: torch.Tensor | None  # of the inputs, or of the outputs; None if tokens do not pair up


class SourceProduct:
    """A weight of the source with its outputs, which are worked out once for all that need them."""

    def __init__(self, lazy: Lazy, residual_factor: float | None, *, is_head: bool) -> None:
        self.lazy, self.residual_factor = lazy, residual_factor
        self.weight = None if is_head else lazy.fetch()
        self._outputs: dict[Stream, torch.Tensor] = {}
        # Errors are summed at the inputs or at the outputs, whichever is cheaper.
        narrows = 2 * lazy.shape[0] <= lazy.shape[1]
        self.by_outputs = not is_head and (narrows or residual_factor is not None)

    def rows(self, rows: Any) -> torch.Tensor:
        return self.lazy.fetch_rows(rows) if self.weight is None else self.weight[rows]

    def outputs(self, run: Stream, *, keep: bool) -> torch.Tensor:
        assert self.weight is not None
        outputs = self._outputs.pop(run, None)
        outputs = run.inputs() @ self.weight.T if outputs is None else outputs
        if keep:
            self._outputs[run] = outputs
            run.network.swap.track(outputs)
        return run.network.swap.load(outputs)

    def sample(self, run: Stream, *, by_outputs: bool) -> Sample:
        inputs, leader = run.inputs(), run.leader
        theirs, ours = leader.product if leader else None, run.product
        assert leader and ours
        if not theirs or (theirs.key, theirs.inputs.shape) != (ours.key, inputs.shape):
            return Sample(inputs, None)
        if not by_outputs:
            return Sample(inputs, leader.inputs() - inputs)
        assert self.weight is not None
        outputs = self.outputs(leader, keep=True)
        errors = torch.addmm(outputs, inputs, self.weight.T, alpha=-1)
        residuals = [each.residual for each in (leader, run) if each.residual is not None]
        if self.residual_factor and [each.numel() for each in residuals] == [errors.numel()] * 2:
            aimed, reached = (run.network.swap.load(r).reshape(errors.shape) for r in residuals)
            errors.add_(aimed - reached, alpha=1 / self.residual_factor)
            sizes = aimed.add(outputs, alpha=self.residual_factor).norm(dim=1, keepdim=True)
            sizes.clamp_(min=float(sizes.median()) / 4 or 1)
            return Sample(inputs / sizes, errors.div_(sizes))
        return Sample(inputs, errors)


class Statistics:
    """What the runs through one output show of one input, for all the weights that take it."""

    def __init__(self, source: SourceProduct, runs: Sequence[Stream]) -> None:
        (rows, cols), device = source.lazy.shape, source.lazy.device
        self.by_outputs = source.by_outputs
        self.covariance = Covariance(cols, device)
        self._products = torch.zeros(rows if self.by_outputs else cols, cols, device=device)
        self._solved = False
        for run in runs:
            inputs, errors = source.sample(run, by_outputs=self.by_outputs)
            self.covariance.add(inputs)
            if errors is not None:
                self._products.addmm_(errors.T, inputs)
            run.network.swap.trim()
        if runs:
            require_finite(self.covariance.diagonal, runs[0].network, source.lazy)
        self.covariance.damp()

    def correction(self, source: SourceProduct, rows: Any) -> torch.Tensor:
        """Return the full correction of some rows. The covariance must have been factored."""
        if not self._solved:
            self._products, self._solved = self.covariance.solve(self._products), True
        return self._products[rows] if self.by_outputs else source.rows(rows) @ self._products

    def share(self, source: SourceProduct, held_back: Sequence[Stream]) -> float:
        """Return the share of the correction, from 0 to 1, that is best for held-back tokens."""
        if not held_back or not self._products.any():
            return 0.0
        count = source.lazy.shape[0]
        rows = np.unique(np.arange(_TRIED_ROWS) * count // _TRIED_ROWS)
        correction, gain, size = self.correction(source, rows), 0.0, 0.0
        weight = None if self.by_outputs else source.rows(rows)
        for run in held_back:
            inputs, errors = source.sample(run, by_outputs=self.by_outputs)
            if errors is not None:
                errors = errors[:, rows] if weight is None else errors @ weight.T
                changes = inputs @ correction.T
                gain += float((errors * changes).sum())
                size += float(changes.square().sum())
        return min(gain / size, 1.0) if gain > 0 and size > 0 else 0.0
