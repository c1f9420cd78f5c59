"""Types in which each value has a code of its own: `level * scale + offset`."""

from abc import abstractmethod

import numpy as np

from refold.tensors.codecs.feedback.grid import Fields, Grid, keep_choice
from refold.tensors.codecs.feedback.kernel import Levels, search_group
from refold.tensors.index import Array

LEVELS = "levels"
# How far beyond an end of the levels a candidate puts a group's extreme, in steps between levels.
# Zero is among them, so that values which lie on a grid already stay where they are.
_CLIPS = np.linspace(-1, 1.875, 24, dtype=np.float32)[:, None]
_CLIPS_OF_BOTH_ENDS = np.linspace(-0.5, 1, 7, dtype=np.float32)[:, None]


class ScalarGrid(Grid):
    levels: Levels
    has_offsets = False
    signed_scales = False

    @abstractmethod
    def storable(
        self, fields: Fields, number: int, scales: Array, offsets: Array
    ) -> tuple[Fields, Array, Array]:
        """Return the nearest candidates that a group can store: as fields, and as values."""

    def round_group(self, fields: Fields, columns: Array, aim: Array, factor: Array) -> Array:
        number = int(columns[0]) // self.group
        propose = self._ranges if self.has_offsets else self._scales
        candidates, scales, offsets = self.storable(fields, number, *propose(aim))
        levels, choice = search_group(aim, factor, scales, offsets, self.levels)
        fields[LEVELS][columns] = levels
        keep_choice(fields, number, candidates, choice)
        rows = np.arange(len(choice))
        return np.asarray(levels * scales[choice, rows] + offsets[choice, rows])

    def _scales(self, aim: Array) -> tuple[Array, Array]:
        """Return candidates that map the largest size to about either end of the levels."""
        levels, low, high = self.levels, aim.min(axis=0), aim.max(axis=0)
        bottom = levels[0] - _CLIPS * (levels[1] - levels[0])
        top = levels[-1] + _CLIPS * (levels[-1] - levels[-2])
        bottom, top = np.minimum(bottom, levels[0] / 2), np.maximum(top, levels[-1] / 2)
        scales = np.maximum(low / bottom, high / top)
        if self.signed_scales and levels[0] != -levels[-1]:
            scales = np.vstack([scales, np.minimum(high / bottom, low / top)])
        return scales, np.zeros_like(scales)

    def _ranges(self, aim: Array) -> tuple[Array, Array]:
        """Return candidates that map the least and the greatest value to about the two ends."""
        low, high, count = aim.min(axis=0), aim.max(axis=0), len(_CLIPS_OF_BOTH_ENDS)
        below, above = (
            _CLIPS_OF_BOTH_ENDS.repeat(count, 0),
            np.tile(_CLIPS_OF_BOTH_ENDS, (count, 1)),
        )
        scales = (high - low) / (self.levels[-1] + below + above)
        return scales, low + below * scales
