"""Where the elements of a stored tensor lie in the model's roles.

Two layouts store one weight under other names, with its rows and columns in other orders. Each is
drafted from a model whose roles are marked, and its tensors are then followed down to the marks.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from refold.model.model import Model
from refold.model.roles import Key
from refold.tensors.codec import DType
from refold.tensors.computed import Cast
from refold.tensors.index import Array, Index
from refold.tensors.scaled import Scaled
from refold.tensors.tensor import Planes, Tensor
from refold.tensors.views import Concat, Reshaped, Take, Transposed

Role = Key | str  # a tensor that has no role goes by its name
Replacing = Callable[["Marked", Index, Index], Array | None]
UNKNOWN = -1


class Marked(Tensor):
    """A role's tensor. `replacing` may give other float32 values for it."""

    __slots__ = ("base", "number", "replacing")

    def __init__(self, base: Tensor, number: int, replacing: Replacing | None) -> None:
        super().__init__(base.shape, base.codec)
        self.base, self.number, self.replacing = base, number, replacing

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        values = self.replacing(self, rows, cols) if self.replacing else None
        return (
            self.base.read(rows, cols, dtype)
            if values is None
            else values.astype(dtype, copy=False)
        )

    def planes(self) -> Planes | None:
        return self.base.planes()

    @property
    def column_major(self) -> bool:
        return self.base.column_major


class Marks:
    """Gives a role the same number in every model."""

    def __init__(self) -> None:
        self._numbers: dict[Role, int] = {}

    def number_of(self, role: Role) -> int:
        return self._numbers.setdefault(role, len(self._numbers))

    def mark(self, model: Model, replacing: Replacing | None = None) -> Model:
        """Return the model with its matrices marked."""

        def mark_one(role: Role, tensor: Tensor) -> Tensor:
            is_matrix = len(tensor.shape) > 1
            return Marked(tensor, self.number_of(role), replacing) if is_matrix else tensor

        return replace(
            model,
            tensors={key: mark_one(key, tensor) for key, tensor in model.tensors.items()},
            extras={name: mark_one(name, tensor) for name, tensor in model.extras.items()},
        )


def trace(tensor: Tensor, rows: Array, cols: Array) -> Array:
    """Return the role's number, row and column of each of these elements, as three rows."""
    if isinstance(tensor, Marked):
        return np.stack([np.full_like(rows, tensor.number), rows, cols])
    if isinstance(tensor, Cast | Scaled):
        return trace(tensor.base, rows, cols)
    if isinstance(tensor, Transposed):
        return trace(tensor.base, cols, rows)
    if isinstance(tensor, Reshaped):
        return trace(tensor.base, *np.divmod(rows * tensor.cols + cols, tensor.base.cols))
    place = [rows, cols]
    if isinstance(tensor, Take):
        index, own = tensor.index, place[tensor.axis]
        place[tensor.axis] = (
            index.start + own * index.step if isinstance(index, range) else index[own]
        )
        return trace(tensor.base, *place)
    found = np.full((3, len(rows)), UNKNOWN)
    if isinstance(tensor, Concat):
        owners = np.searchsorted(tensor.starts, place[tensor.axis], side="right") - 1
        place[tensor.axis] = place[tensor.axis] - np.array(tensor.starts)[owners]
        for owner, chosen in groups_of(owners):
            found[:, chosen] = trace(tensor.parts[owner], place[0][chosen], place[1][chosen])
    return found


def groups_of(labels: Array) -> list[tuple[int, Array]]:
    """Return each label with the places that have it, in rising order."""
    order = np.argsort(labels, kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(order, starts[1:]), strict=True))


@dataclass(frozen=True)
class Placement:
    """A matrix each of whose rows is a whole or part row of a role, with the same columns."""

    roles: Array  # for each row
    rows: Array
    cols: Array

    @staticmethod
    def of_edges(first_column: Array, first_row: Array, last_row: Array) -> "Placement | None":
        """Return None if the traces of these edges show that the matrix is of another kind."""
        within_rows = all((edge[:2] == edge[:2, :1]).all() for edge in (first_row, last_row))
        aligned = (first_row[2] == last_row[2]).all() and (first_column[2] == first_row[2, 0]).all()
        known = (first_column[0] != UNKNOWN).all()
        return (
            Placement(first_column[0], first_column[1], first_row[2])
            if within_rows and aligned and known
            else None
        )

    @staticmethod
    def of(tensor: Tensor) -> "Placement | None":
        rows, cols = np.arange(tensor.rows), np.arange(tensor.cols)
        edges = ((rows, rows * 0), (cols * 0, cols), (cols * 0 + rows[-1], cols))
        return Placement.of_edges(*(trace(tensor, *edge) for edge in edges))

    def rows_holding(self, roles: Array, rows: Array) -> Array:
        """Return the row of the matrix that holds each of these rows of roles, or UNKNOWN."""
        return places_in(self.roles << 32 | self.rows, roles << 32 | rows)


def places_in(values: Array, wanted: Array) -> Array:
    """Return where each wanted value lies among `values`, or UNKNOWN."""
    order = np.argsort(values, kind="stable")
    found = order[np.searchsorted(values, wanted, sorter=order).clip(max=len(values) - 1)]
    return np.where(values[found] == wanted, found, UNKNOWN)
