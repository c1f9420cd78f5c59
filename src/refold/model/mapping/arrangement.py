"""The index arithmetic of a row: where each role's values lie in a stored tensor."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from refold.model.part import EXPERT_AXIS
from refold.model.roles import Axes, Side, length
from refold.model.rows import REST, Row, in_order
from refold.tensors.index import Index, simplify_index
from refold.tensors.tensor import Shape


@dataclass(frozen=True)
class Weave:
    """One side of a stored matrix."""

    places: list[Index]  # where each role's positions lie
    sources: Index  # which position of all the roles, one after another, lies at each place


@dataclass(frozen=True)
class Arrangement:
    outputs: Weave
    inputs: Weave | None  # None for a vector or a bias
    band: int  # each run of so many outputs is stored transposed; 0 if none is
    shape: Shape


@lru_cache(maxsize=1024)
def arrangement(row: Row, axes: tuple[Axes, ...], is_weight: bool) -> Arrangement:
    named = {axis for role in axes for axis, _ in (*role.outputs, *role.inputs)}
    assert named.issuperset(row.order), f"{row} orders an axis that its roles lack"
    sides = [role.outputs for role in axes], [role.inputs for role in axes]
    outputs, inputs = (
        _weave(each if side == row.side else each[:1], row, row.per if side == row.side else None)
        for side, each in enumerate(sides)
    )
    first, rows, cols = axes[0], len(outputs.sources), len(inputs.sources)
    if not (first.inputs and is_weight):
        shape = (not first.inputs and _shape(row, first, rows)) or (rows,)
        column = row.column_bias and not is_weight
        return Arrangement(outputs, None, 0, () if row.scalar else (rows, 1) if column else shape)
    plain = (cols, rows) if row.transposed else (rows, cols)
    band = rows if row.transposed else _trailing(row, first)
    return Arrangement(outputs, inputs, band, _shape(row, first, rows * cols) or plain)


def _weave(sides: list[Side], row: Row, per: str | None) -> Weave:
    if not per and not any(axis in row.order for side in sides for axis, _ in side):
        bounds = np.cumsum([0, *map(length, sides)]).tolist()
        return Weave(list(map(range, bounds, bounds[1:])), range(bounds[-1]))
    blocks, start = [], 0
    in_turn = len(sides) - row.following if per else len(sides)
    for number, side in enumerate(sides):
        sizes = dict(side)
        numbers = np.arange(start, start := start + length(side)).reshape(*sizes.values())
        stored = in_order(list(sizes), row.order)
        moved = numbers.transpose([list(sizes).index(axis) for axis in stored])
        if row.within in sizes:
            later = (slice(None),) * stored.index(row.within) + (slice(1, None),)
            moved = moved.copy()
            moved[later] = numbers.reshape(moved.shape)[later]
        numbers = moved
        outer = stored.index(per) + 1 if per and number < in_turn else 0
        blocks.append(numbers.reshape(math.prod(numbers.shape[:outer]), -1))
    sources = np.concatenate([np.hstack(blocks[:in_turn]), *blocks[in_turn:]], axis=None)
    places = np.split(np.argsort(sources), np.cumsum([block.size for block in blocks])[:-1])
    return Weave([simplify_index(place) for place in places], simplify_index(sources))


def _trailing(row: Row, axes: Axes) -> int:
    """Return the length of the outputs that a shape puts after the inputs."""
    named, inputs = [axis for dim in row.shape for axis in dim], dict(axes.inputs)
    start = next((i for i, axis in enumerate(named) if axis in inputs), len(named))
    after = tuple(axis for axis in axes.outputs if axis[0] in named[start:])
    return length(after) if after else 0


def _shape(row: Row, axes: Axes, size: int) -> Shape:
    """Return the stored shape of one expert's tensor; empty if the row states none."""
    sizes = {"1": 1, REST: 1, EXPERT_AXIS: 1, **dict((*axes.outputs, *axes.inputs))}
    shape = row.shape[1:] if row.stacked and row.shape[:1] == ((EXPERT_AXIS,),) else row.shape
    dims = [math.prod(sizes[axis] for axis in dim) for dim in shape]
    rest = size // math.prod(dims)
    return tuple(n * rest if REST in dim else n for n, dim in zip(dims, shape, strict=True))
