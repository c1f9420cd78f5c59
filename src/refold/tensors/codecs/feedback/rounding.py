"""The order in which columns are rounded, and the feedback between their groups."""

import math
from collections.abc import Iterator

import numpy as np

from refold.tensors.codecs.feedback.grid import Fields, Grid
from refold.tensors.index import Array

_PANEL = 256  # columns whose feedback is one matrix product


def column_order(grid: Grid, importance: Array) -> Array:
    """Return the columns by rising importance, with each block, group and unit kept together.

    The most important are rounded first, so that the others can make up for them.
    """
    keys = [np.arange(grid.cols)]
    for size in (grid.unit, grid.group, grid.block):
        keys += [keys[0] // size, importance.reshape(-1, size).sum(axis=1).repeat(size)]
    return np.lexsort(keys)


class Rounder:
    """Rounds any rows of a matrix, each as it would alone. Threads may share it.

    `factor` is the lower Cholesky factor of the covariance, with its columns in `order`. It is
    overwritten. A vector stands for a diagonal one, which gives no feedback.
    """

    def __init__(self, grid: Grid, order: Array, factor: Array) -> None:
        self.grid, self._order, self._factor = grid, order, factor
        panel = math.lcm(_PANEL, grid.block) if grid.block <= _PANEL else _PANEL
        sizes = {panel, grid.block, grid.group}
        self._sizes = sorted((size for size in sizes if size <= grid.cols), reverse=True)
        self._weights = np.square(factor.diagonal() if factor.ndim == 2 else factor)
        if factor.ndim == 2:
            self._turn_into_gains(slice(0, grid.cols), 0)

    def round(self, values: Array) -> dict[str, Array]:
        """Return the planes of whole rows of finite float32 values."""
        fields = self.grid.blank_fields(len(values))
        with np.errstate(all="ignore"):  # a scale may be 0, or too large to store
            self._round(fields, values.T[self._order], slice(0, self.grid.cols), 0)
            return self.grid.pack(fields)

    def _parts(self, span: slice, level: int) -> Iterator[slice]:
        size = self._sizes[level]
        for start in reversed(range(span.start, span.stop, size)):
            yield slice(start, min(start + size, span.stop))

    def _turn_into_gains(self, span: slice, level: int) -> None:
        """Make what lies below each part the matrix by which later errors move that part's aim."""
        for part in self._parts(span, level):
            if part.stop < span.stop:
                below = self._factor[part.stop : span.stop, part]
                below[:] = below @ np.linalg.inv(self._factor[part, part])
            if level + 1 < len(self._sizes):
                self._turn_into_gains(part, level + 1)

    def _round(self, fields: Fields, aim: Array, span: slice, level: int) -> Array:
        """Round the columns of `span`, and return their values."""
        grid, columns, feeds_back = self.grid, self._order[span], self._factor.ndim == 2
        if level and self._sizes[level - 1] == grid.block:
            stored = np.argsort(columns)
            number = int(columns[0]) // grid.block
            grid.start_block(fields, number, aim[stored], self._weights[span][stored])
        if level == len(self._sizes):
            factor = self._factor[span, span] if feeds_back else np.diag(self._factor[span])
            return grid.round_group(fields, columns, aim, factor)
        values, errors = np.empty_like(aim), np.empty_like(aim)
        for part in self._parts(span, level):
            own = slice(part.start - span.start, part.stop - span.start)
            target = aim[own]
            if feeds_back and part.stop < span.stop:
                target = target + self._factor[part.stop : span.stop, part].T @ errors[own.stop :]
            values[own] = self._round(fields, target, part, level + 1)
            errors[own] = aim[own] - values[own]
        return values
