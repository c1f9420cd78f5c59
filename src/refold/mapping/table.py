"""How a layout's stored tensors are made of roles. A table has no direction.

A name may hold the fields `{layer}`, `{expert}` and `{layers}` (the layer count), each with a whole
offset such as `{layer+1}`. It ends in `.weight` or `.bias` unless it spells the two itself, as in
`mlp1_{weight|bias}` or `gate_up_proj{|_bias}`.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from refold.model.roles import BIAS, NORM_ROLES, WEIGHT


@dataclass(frozen=True)
class Row:
    roles: tuple[str, ...]
    per: str | None = None  # roles alternate at each step of this axis; otherwise they follow
    order: tuple[str, ...] = ()  # these output axes, wherever a role has them, come in this order
    transposed: bool = False  # a matrix is stored [inputs, outputs]
    stacked: bool = False  # one tensor holds every expert, along a new first axis
    offset: float = 0.0  # added to a weight in storage
    last_axis: tuple[str, ...] = ()  # a vector is stored as a matrix whose rows are these axes

    @cached_property
    def plain(self) -> bool:
        """One role as it is. Most rows are, and a large model has 100,000 of them."""
        return self == Row(self.roles[:1])


Table = Mapping[str, Row | str]  # a plain string is a role stored as it is


def as_row(row: Row | str) -> Row:
    return Row((row,)) if isinstance(row, str) else row


def join(roles: str, *, per: str | None = None) -> Row:
    return Row(tuple(roles.split()), per)


def order(row: Row | str, axes: str) -> Row:
    return replace(as_row(row), order=tuple(axes.split()))


def transposed(row: Row | str) -> Row:
    return replace(as_row(row), transposed=True)


def stack(row: Row | str) -> Row:
    return replace(as_row(row), stacked=True)


def plus(row: Row | str, offset: float) -> Row:
    return replace(as_row(row), offset=offset)


def rows_of(row: Row | str, axes: str) -> Row:
    return replace(as_row(row), last_axis=tuple(axes.split()))


def interleaved(row: Row | str) -> Row:
    """Rotary pairs side by side, as in Meta's files, instead of half a head apart."""
    return order(row, "freq half")


def in_order(axes: Sequence[str], order: Sequence[str]) -> list[str]:
    """`axes`, with those that `order` names put in that order, in the places that they had."""
    moved = iter([axis for axis in order if axis in axes])
    return [next(moved) if axis in order else axis for axis in axes]


def without(table: Table, roles: str) -> dict[str, Row | str]:
    """The rows that hold none of these roles."""
    gone = set(roles.split())
    return {name: row for name, row in table.items() if gone.isdisjoint(as_row(row).roles)}


def norms_plus(table: Table, offset: float) -> dict[str, Row | str]:
    """`table`, with `offset` added to every norm in storage."""
    return {
        name: plus(row, offset) if as_row(row).roles[0] in NORM_ROLES else row
        for name, row in table.items()
    }


def overlay(parent: Table, changes: Table) -> dict[str, Row | str]:
    """`parent`, with `changes` in place of its rows for the same roles."""
    roles = " ".join(role for row in changes.values() for role in as_row(row).roles)
    return {**without(parent, roles), **changes}


FIELD = re.compile(r"\{(layer|layers|expert)([+-]\d{1,6})?\}")
SPELLINGS = re.compile(r"\{([^{}|]*)\|([^{}|]*)\}")


def fill(template: str, part: str, layer: int | None, expert: int | None, layers: int) -> str:
    pieces = _pieces(template, part)
    values = {"layer": layer, "expert": expert, "layers": layers}
    return "".join(
        text + (str((values[field] or 0) + offset) if field else "")
        for text, field, offset in pieces
    )


@cache
def _pieces(template: str, part: str) -> list[tuple[str, str | None, int]]:
    """(text, the field after it, that field's offset), for one part's spelling."""
    if not SPELLINGS.search(template):
        template += f".{{{WEIGHT}|{BIAS}}}"
    split = [*FIELD.split(SPELLINGS.sub(r"\2" if part == BIAS else r"\1", template)), None, None]
    return [(split[i] or "", split[i + 1], int(split[i + 2] or 0)) for i in range(0, len(split), 3)]
