"""The tensors that calibration rounds, and the file in which they wait to be written."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from refold.basics.errors import RefoldError, TransientError
from refold.basics.threads import ordered_map
from refold.model.mapping.assembly import Entry
from refold.quantize.drift import drift
from refold.tensors.arrays import count_non_finite
from refold.tensors.codec import F32, DType, Scalar
from refold.tensors.codecs.feedback.grid import Grid
from refold.tensors.codecs.feedback.rounding import Rounder, column_order
from refold.tensors.computed import Computed
from refold.tensors.index import Array, Index, pick, positions, simplify_index
from refold.tensors.tensor import Tensor

_BAND, _LEAST_ROWS, _MOST_ROWS = 2**21, 64, 512  # what one thread rounds at a time
_SAFE, _LARGEST = 2.0**12, 2.0**29  # sizes up to which no scale, and no search, overflows


class Store:
    """One output's rounded tensors. The file gets its place after the output is planned."""

    def __init__(self) -> None:
        self.path, self.size = Path(), 0
        self.typical_error = 0.0  # of the output's types, which bounds the corrections

    def reserve(self, size: int) -> int:
        self.size += size
        return self.size - size


@dataclass(frozen=True)
class _Region:
    """The rows of one plane in a store."""

    store: Store
    offset: int
    cols: int
    codec: Scalar

    def write(self, rows: Array, values: Array) -> None:
        values = np.ascontiguousarray(values, self.codec.dtype).view(np.uint8)
        with self.store.path.open("r+b") as file:
            for run in _runs(rows):
                file.seek(self.offset + int(rows[run.start]) * values.shape[1])
                file.write(values[run].data)

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        values, wanted = np.empty((len(rows), self.cols), self.codec.dtype), positions(rows)
        data = values.view(np.uint8)
        with self.store.path.open("rb") as file:
            for run in _runs(wanted):
                file.seek(self.offset + int(wanted[run.start]) * data.shape[1])
                if file.readinto(data[run].data) != data[run].size:
                    raise TransientError(f"{self.store.path}: was cut short while the job ran.")
        return pick(values, 1, cols, 0)


def _runs(rows: Array) -> list[slice]:
    edges = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
    return list(map(slice, edges, edges[1:]))


class Claim:
    """A tensor of an output, whose rows are rounded as the worker reaches them.

    `importance` is that of `--imatrix`, for the rows that it never reaches.
    """

    def __init__(self, entry: Entry, grid: Grid, importance: Tensor | None, store: Store) -> None:
        self.entry, self.grid, self._importance = entry, grid, importance
        self.finished, self._store = False, store
        self._done: Array | None = None  # for each row, while some are
        self._regions = {}
        for name, plane in grid.planes.items():
            rows, cols = plane.shape(entry.tensor.rows, grid.cols)
            offset = store.reserve(rows * cols * plane.codec.dtype.itemsize)
            self._regions[name] = _Region(store, offset, cols, plane.codec)

    @property
    def begun(self) -> bool:
        return self._done is not None

    def tensor(self) -> Tensor:
        """Return the rounded tensor, which can be read once the claim is finished."""
        source = self.entry.tensor
        planes: dict[str, Tensor] = {
            name: Computed((source.rows, region.cols), region.codec, region.read)
            for name, region in self._regions.items()
        }
        return self.grid.tensor(source.shape, planes)

    def lacks(self, rows: Array) -> Array:
        """Return whether each of these rows is still to be rounded."""
        return np.full(len(rows), not self.finished) if self._done is None else ~self._done[rows]

    def round(self, rounder: Rounder, rows: Array, change: Array | None, threads: int) -> None:
        """Round and store some rows, after adding a row of `change` to each."""
        step = min(max(_BAND // self.grid.cols // 16 * 16, _LEAST_ROWS), _MOST_ROWS)
        order = np.argsort(rows)
        bands = np.split(order, range(step, len(order), step))
        for band, planes in zip(
            bands,
            ordered_map(partial(self._round, rounder, rows, change), bands, threads),
            strict=True,
        ):
            for name, region in self._regions.items():
                region.write(rows[band], planes[name])
        if self._done is None:
            self._done = np.zeros(self.entry.tensor.rows, bool)
        self._done[rows] = True
        if self._done.all():
            self.finished, self._done = True, None

    def finish(self, threads: int) -> None:
        """Round the remaining rows without feedback."""
        tensor, importance = self.entry.tensor, self._importance
        for band, rows in enumerate(
            np.split(np.arange(tensor.rows), importance.rows if importance else 1)
        ):
            if len(rows := rows[self.lacks(rows)]):
                weights = np.ones(tensor.cols, np.float32)
                if importance:
                    found = importance.read(range(band, band + 1), range(tensor.cols), F32.dtype)[0]
                    weights = weights + found / (np.median(found) or 1)
                order = column_order(self.grid, weights)
                self.round(Rounder(self.grid, order, np.sqrt(weights[order])), rows, None, threads)

    def read(self, rows: Array, threads: int) -> Array:
        """Return the values of some rows as they are stored, rounding them first if need be."""
        if self.lacks(rows).any():
            self.finish(threads)
        regions = self._regions.items()
        return self.grid.decode({n: r.read(rows, range(r.cols), r.codec.dtype) for n, r in regions})

    def _round(
        self, rounder: Rounder, rows: Array, change: Array | None, band: Array
    ) -> Mapping[str, Array]:
        name, codec = self.entry.name, self.grid.codec
        values = self.entry.tensor.read(
            simplify_index(rows[band]), range(self.grid.cols), F32.dtype
        )
        if count_non_finite(values):
            raise RefoldError(
                f"{name}: holds a NaN or an infinity, which {codec.name} cannot store."
            )
        if change is not None:
            values = values + _limit(change[band], values, drift(codec, self._store.typical_error))
        peak = np.abs(values).max()
        planes = rounder.round(values) if peak <= min(codec.largest, _LARGEST) else None
        if planes is None or (peak > _SAFE and count_non_finite(self.grid.decode(planes))):
            raise RefoldError(
                f"{name}: holds values too large for {codec.name}. Choose a wider type."
            )
        return planes


def _limit(change: Array, values: Array, share: float) -> Array:
    """Return the change, shortened in each row where it is more than a share of the values."""
    most, size = share * np.linalg.norm(values, axis=1), np.linalg.norm(change, axis=1)
    kept = np.divide(most, size, np.ones_like(size), where=size > most)
    return np.asarray(change * kept[:, None])
