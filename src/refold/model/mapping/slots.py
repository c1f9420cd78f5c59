"""A table applied to one model: each stored tensor, with the way to its roles and back."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from refold.basics.errors import RefoldError
from refold.model.mapping.arrangement import Arrangement, arrangement
from refold.model.roles import BIAS, WEIGHT, Axes, Geometry, Key
from refold.model.rows import LABEL, Row, Table, as_row, fill, for_layer
from refold.model.traits import Trait
from refold.tensors import ops
from refold.tensors.tensor import Shape, Tensor


@dataclass(frozen=True, slots=True)
class Slot:
    name: str
    row: Row
    keys: tuple[Key, ...]  # the row's roles; for a stacked row, those of each expert in turn
    axes: tuple[Axes, ...]  # of each role
    traits: Trait  # of the first role

    @property
    def part(self) -> str:
        return self.keys[0].part

    @property
    def shape(self) -> Shape:
        """The shape in storage."""
        if self.row.plain:
            return self.axes[0].shape(self.part)
        one = self._arrangement.shape
        if self.row.shares_first_axis and self.part == WEIGHT:
            return (self._experts * one[0], *one[1:])
        return (self._experts, *one) if self.row.stacked else one

    @property
    def _experts(self) -> int:
        return len(self.keys) // len(self.axes)

    @property
    def is_linear(self) -> bool:
        """Whether it stores a linear layer's weights as they are, so that an update has a place."""
        plan = self._arrangement
        whole = plan.band in (0, len(plan.outputs.sources))
        return bool(plan.inputs) and whole and not self.row.values and not self.row.side

    def read(self, stored: Tensor) -> dict[Key, Tensor]:
        if stored.shape != self.shape:
            raise RefoldError(
                f"{self.name} has the shape {list(stored.shape)}, but the config implies "
                f"{list(self.shape)}. Correct the config, or override it with --set."
            )
        if self.row.plain:
            return {self.keys[0]: stored}
        plan, values = self._arrangement, self.row.values if self.part == WEIGHT else None
        each = [stored]
        if self.row.stacked:
            each = ops.unstack(ops.reshape(stored, (self._experts, *plan.shape)))
        parts = [part for one in each for part in self._parts(_as_matrix(one, plan), plan)]
        return dict(
            zip(self.keys, map(values.from_stored, parts) if values else parts, strict=True)
        )

    def write(self, tensors: Mapping[Key, Tensor]) -> Tensor:
        if self.row.plain:
            return tensors[self.keys[0]]
        plan, values = self._arrangement, self.row.values if self.part == WEIGHT else None
        parts = [values.to_stored(tensors[key]) if values else tensors[key] for key in self.keys]
        width, joined = len(self.axes), parts
        if width > 1 or self.row.order or self.row.side:  # most stacks of experts need none of this
            starts = range(0, len(parts), width)
            joined = [self._join_parts(parts[start : start + width], plan) for start in starts]
        if plan.band:
            joined = [_bands_transposed(one, plan.band) for one in joined]
        return ops.reshape(ops.stack(joined) if self.row.stacked else joined[0], self.shape)

    def split(self, joined: Tensor) -> list[Tensor]:
        """Return each role's share of what follows the outputs: a weight, a bias, LoRA's B."""
        return [ops.take(joined, 0, place) for place in self._arrangement.outputs.places]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Join the roles into the stored tensor: the inverse of `split`."""
        if len(parts) == 1 and not self.row.order:
            return parts[0]
        return ops.weave(parts, self._arrangement.outputs.sources)

    def role_inputs(self, matrix: Tensor) -> Tensor:
        """Return what follows the stored inputs, such as LoRA's A, in the order of the roles."""
        inputs = self._arrangement.inputs
        return ops.take(matrix, 1, inputs.places[0]) if inputs and self.row.order else matrix

    def stored_inputs(self, matrix: Tensor) -> Tensor:
        """Put a matrix's inputs in their stored order: the inverse of `role_inputs`."""
        inputs = self._arrangement.inputs
        return ops.take(matrix, 1, inputs.sources) if inputs and self.row.order else matrix

    @property
    def _arrangement(self) -> Arrangement:
        return arrangement(self.row, self.axes, self.part == WEIGHT)

    def _parts(self, matrix: Tensor, plan: Arrangement) -> list[Tensor]:
        if self.row.side and plan.inputs:
            [rows] = self.split(matrix)
            return [ops.take(rows, 1, place) for place in plan.inputs.places]
        return self.split(self.role_inputs(matrix))

    def _join_parts(self, parts: Sequence[Tensor], plan: Arrangement) -> Tensor:
        if self.row.side and plan.inputs:
            return self.join([ops.take(ops.concat(parts, 1), 1, plan.inputs.sources)])
        return self.stored_inputs(self.join(parts))


def _as_matrix(stored: Tensor, plan: Arrangement) -> Tensor:
    """Outputs by inputs, each still in the stored order."""
    if plan.inputs is None:
        return ops.reshape(stored, (stored.size,))
    rows, cols = len(plan.outputs.sources), len(plan.inputs.sources)
    if not plan.band:
        return ops.reshape(stored, (rows, cols))
    return _bands_transposed(ops.reshape(stored, (stored.size // plan.band, plan.band)), cols)


def _bands_transposed(matrix: Tensor, band: int) -> Tensor:
    starts = range(0, matrix.rows, band)
    return ops.concat([ops.transpose(ops.take(matrix, 0, range(i, i + band))) for i in starts], 0)


def slots(table: Table, keys: Collection[Key], geometry: Geometry, layers: int) -> list[Slot]:
    """Return the stored tensors that hold `keys`, from the first layer to the last.

    A key that no row holds is left out; `find_unplaced` finds those.
    """
    rows = {template: as_row(row) for template, row in table.items()}

    @cache
    def led_by(role: str, layer: int | None, part: str) -> list[tuple[str, Row, tuple[Axes, ...]]]:
        held = geometry.by_layer[layer]
        names = [n for n, row in rows.items() if role in row.roles and held.keys() >= {*row.roles}]
        return [
            (
                name.replace(LABEL, held[role].label),
                rows[name],
                tuple(held[each].axes for each in _roles(rows[name], part)),
            )
            for name in for_layer(names, layer, layers)
            if rows[name].roles[0] == role
        ]

    def place_in_model(key: Key) -> tuple[int, int, int, int, bool]:
        """Return a key's place in the order of writing.

        An expert's tensors stay together, since they often come from one stored tensor.
        """
        stage, place = geometry[key].place
        expert = -1 if key.expert is None else key.expert
        return stage, key.layer or 0, expert, place, key.part == BIAS

    present = {key for key in keys if geometry.get(key)}
    found = []
    for key in sorted(present, key=place_in_model):
        for template, row, axes in led_by(key.role, key.layer, key.part):
            if row.stacked and key.expert:
                continue
            members = (key,) if row.plain else tuple(_members(row, key, geometry[key].experts))
            if present.issuperset(members):
                nth = _number_among_peers(key, geometry) if "{nth" in template else 0
                name = fill(template, key, layers, nth)
                found.append(Slot(name, row, members, axes, geometry.traits(key)))
    return found


def _number_among_peers(key: Key, geometry: Geometry) -> int:
    return sum(key.role in geometry.by_layer[layer] for layer in range(key.layer or 0))


def find_unplaced(found: Sequence[Slot], keys: Collection[Key]) -> list[Key]:
    placed = {key for slot in found for key in slot.keys}
    return [key for key in keys if key not in placed]


def _roles(row: Row, part: str) -> tuple[str, ...]:
    """Roles that are joined along their inputs share the bias of the first."""
    return row.roles[:1] if row.side and part == BIAS else row.roles


def _members(row: Row, first: Key, experts: int) -> Iterator[Key]:
    for expert in range(experts) if row.stacked else (first.expert,):
        for role in _roles(row, first.part):
            yield Key(role, first.layer, expert, first.part)
