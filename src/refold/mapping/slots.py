"""A table applied to one model: each stored tensor, with the way to its roles and back."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from refold.errors import RefoldError
from refold.lazy import ops
from refold.lazy.computed import shift
from refold.lazy.index import Index, simplified
from refold.lazy.tensor import Shape, Tensor
from refold.mapping.table import Row, Table, as_row, fill, in_order
from refold.model.roles import (
    BIAS,
    EXPERT_ROLES,
    GLOBAL_ROLES,
    ROLES,
    WEIGHT,
    Axes,
    Geometry,
    Key,
    length,
)


@dataclass(frozen=True, slots=True)
class Slot:
    name: str
    row: Row
    keys: tuple[Key, ...]  # the row's roles; for a stacked row, those of each expert in turn
    axes: tuple[Axes, ...]  # of each role

    @property
    def part(self) -> str:
        return self.keys[0].part

    @property
    def shape(self) -> Shape:
        """The shape in storage."""
        one = self._shape_of_one()
        return (len(self.keys) // len(self.axes), *one) if self.row.stacked else one

    def read(self, stored: Tensor) -> dict[Key, Tensor]:
        if stored.shape != self.shape:
            raise RefoldError(
                f"{self.name} has the shape {list(stored.shape)}, but the config implies "
                f"{list(self.shape)}. Correct the config, or override it with --set."
            )
        if self.row.plain:
            return {self.keys[0]: stored}
        tensors: list[Tensor] = []
        for one in ops.unstack(stored) if self.row.stacked else [stored]:
            if self._is_transposed:
                one = ops.transpose(one)
            elif self.row.last_axis:
                one = ops.reshape(one, (one.size,))
            tensors += (shift(part, -self._offset) for part in self.split(one))
        return dict(zip(self.keys, tensors, strict=True))

    def write(self, tensors: Mapping[Key, Tensor]) -> Tensor:
        if self.row.plain:
            return tensors[self.keys[0]]
        parts = [shift(tensors[key], self._offset) for key in self.keys]
        width = len(self.axes)
        joined = [self.join(parts[i : i + width]) for i in range(0, len(parts), width)]
        if self._is_transposed:
            joined = [ops.transpose(one) for one in joined]
        return ops.reshape(ops.stack(joined) if self.row.stacked else joined[0], self.shape)

    def split(self, joined: Tensor) -> list[Tensor]:
        """Each role's share of what follows the output axes: a weight, a bias, LoRA's B."""
        places, _ = _arrangement(self.row, self.axes)
        return [ops.take(joined, 0, place) for place in places]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        if len(parts) == 1 and not self.row.order:
            return parts[0]
        return ops.weave(parts, _arrangement(self.row, self.axes)[1])

    @property
    def _is_transposed(self) -> bool:
        return self.row.transposed and self.part == WEIGHT and bool(self.axes[0].inputs)

    @property
    def _offset(self) -> float:
        return self.row.offset if self.part == WEIGHT else 0.0

    def _shape_of_one(self) -> Shape:
        outputs = sum(length(axes.outputs) for axes in self.axes)
        if self.row.last_axis:
            width = length(tuple(a for a in self.axes[0].outputs if a[0] in self.row.last_axis))
            return (outputs // width, width)
        shape = (outputs, *self.axes[0].shape(self.part)[1:])
        return shape[::-1] if self._is_transposed else shape


def slots(table: Table, keys: Collection[Key], geometry: Geometry, layers: int) -> list[Slot]:
    """The stored tensors that hold `keys`, from the first layer to the last.

    A key that no row holds is left out; `unplaced` finds those.
    """
    rows: dict[str, list[tuple[str, Row, tuple[Axes, ...]]]] = {}
    for template, entry in table.items():
        row = as_row(entry)
        if all(role in geometry for role in row.roles):
            axes = tuple(geometry[role] for role in row.roles)
            rows.setdefault(row.roles[0], []).append((template, row, axes))
    present = set(keys)
    experts = length(geometry["router"].outputs) if "router" in geometry else 0
    found = []
    for key in sorted(present, key=_place_in_model):
        for template, row, axes in rows.get(key.role, ()):
            if row.stacked and key.expert:
                continue
            members = tuple(_members(row, key, experts))
            if present.issuperset(members):
                name = fill(template, key.part, key.layer, key.expert, layers)
                found.append(Slot(name, row, members, axes))
    return found


def unplaced(found: Sequence[Slot], keys: Collection[Key]) -> list[Key]:
    placed = {key for slot in found for key in slot.keys}
    return [key for key in keys if key not in placed]


def _members(row: Row, first: Key, experts: int) -> Iterator[Key]:
    for expert in range(experts) if row.stacked else (first.expert,):
        for role in row.roles:
            yield Key(role, first.layer, expert, first.part)


_ROLE_ORDER = {role: number for number, role in enumerate(ROLES)}


def _place_in_model(key: Key) -> tuple[int, int, int, int, bool]:
    """An expert's tensors stay together, since they often come from one stored tensor."""
    role = _ROLE_ORDER[key.role]
    if key.role in GLOBAL_ROLES:
        return (2 if role else 0, 0, 0, role, key.part == BIAS)
    expert = (key.expert or 0) + 1 if key.role in EXPERT_ROLES else 0
    return (1, key.layer or 0, expert, role, key.part == BIAS)


@lru_cache(maxsize=256)
def _arrangement(row: Row, axes: tuple[Axes, ...]) -> tuple[list[Index], Index]:
    """Where each role's outputs lie in storage, and which of all the outputs lies at each place."""
    if not row.order and not row.per:
        bounds = np.cumsum([0, *(length(role.outputs) for role in axes)]).tolist()
        return list(map(range, bounds, bounds[1:])), range(bounds[-1])
    blocks, start = [], 0
    for role in axes:
        sizes = dict(role.outputs)
        numbers = np.arange(start, start := start + length(role.outputs)).reshape(*sizes.values())
        stored = in_order(list(sizes), row.order)
        numbers = numbers.transpose([list(sizes).index(axis) for axis in stored])
        outer = stored.index(row.per) + 1 if row.per else 0
        blocks.append(numbers.reshape(math.prod(numbers.shape[:outer]), -1))
    sources = np.concatenate(blocks, axis=1).ravel()
    places = np.split(np.argsort(sources), np.cumsum([block.size for block in blocks])[:-1])
    return [simplified(place) for place in places], simplified(sources)
