"""How a layout's stored tensors are made of roles. A table has no direction.

A name may hold the fields `{layer}`, `{expert}`, `{layers}` (the layer count) and `{prediction}`
(the number of a prediction layer among those), each with a whole offset such as `{layer+1}`. It
ends in `.weight` or `.bias` unless it spells the two itself, as in `mlp1_{weight|bias}` or
`gate_up_proj{|_bias}`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from refold.model.family import Family
from refold.model.mapping.value_maps import ValueMap, offset
from refold.model.roles import BIAS, WEIGHT, Key
from refold.model.traits import Trait

REST = "..."  # in a shape, whatever the other dimensions leave


@dataclass(frozen=True)
class Row:
    roles: tuple[str, ...]
    per: str | None = None  # roles alternate at each step of this axis; otherwise they follow
    order: tuple[str, ...] = ()  # these axes, wherever a role has them, come in this order
    within: str | None = None  # the order holds only in the first step of this axis
    transposed: bool = False  # a matrix is stored [inputs, outputs]
    stacked: bool = False  # one tensor holds every expert, along a new first axis
    values: ValueMap | None = None  # applied to a weight in storage
    shape: tuple[tuple[str, ...], ...] = ()  # the axes of each stored dimension
    side: int = 0  # roles are joined along their outputs (0) or their inputs (1)
    scalar: bool = False  # a single value is stored with no dimension

    @cached_property
    def plain(self) -> bool:
        """One role as it is. Most rows are, and a large model has 100,000 of them."""
        return self == Row(self.roles[:1])


Table = Mapping[str, Row | str]  # a plain string is a role stored as it is
Rows = dict[str, Row | str]


def as_row(row: Row | str) -> Row:
    return Row((row,)) if isinstance(row, str) else row


def join(roles: str, *, per: str | None = None, inputs: bool = False) -> Row:
    return Row(tuple(roles.split()), per, side=int(inputs))


def order(row: Row | str, axes: str) -> Row:
    return replace(as_row(row), order=tuple(axes.split()))


def shaped(row: Row | str, pattern: str) -> Row:
    """Store the values, in the order that they have, in these dimensions: `... | 1 | kernel`."""
    return replace(as_row(row), shape=tuple(tuple(dim.split()) for dim in pattern.split("|")))


def stored(row: Row | str, pattern: str) -> Row:
    """Store the axes in this order and in these dimensions: `head | kv_rank | nope`.

    The inputs must stay together. Outputs may come before and after them.
    """
    axes = (axis for axis in pattern.replace("|", " ").split() if axis not in (REST, "1"))
    return shaped(order(row, " ".join(axes)), pattern)


def transposed(row: Row | str) -> Row:
    return replace(as_row(row), transposed=True)


def scalar(row: Row | str) -> Row:
    return replace(as_row(row), scalar=True)


def stack(row: Row | str) -> Row:
    return replace(as_row(row), stacked=True)


def mapped(row: Row | str, values: ValueMap) -> Row:
    return replace(as_row(row), values=values)


def plus(row: Row | str, amount: float) -> Row:
    return mapped(row, offset(amount)) if amount else as_row(row)


def interleaved(row: Row | str) -> Row:
    """Rotary pairs side by side, as in Meta's files, instead of half a head apart."""
    return order(row, "freq half")


def in_order(axes: Sequence[str], order: Sequence[str]) -> list[str]:
    """Return `axes`, with those that `order` names put in that order, in the places they had."""
    moved = iter([axis for axis in order if axis in axes])
    return [next(moved) if axis in order else axis for axis in axes]


def roles_in(table: Table) -> set[str]:
    return {role for row in table.values() for role in as_row(row).roles}


def only(table: Table, roles: Collection[str]) -> Rows:
    """Return the rows that hold nothing but these roles."""
    return {name: row for name, row in table.items() if all(r in roles for r in as_row(row).roles)}


def without(table: Table, roles: str) -> Rows:
    """Return the rows that hold none of these roles."""
    return only(table, roles_in(table) - set(roles.split()))


def overlay(parent: Table, changes: Table) -> Rows:
    """Return `parent`, with `changes` in place of its rows for the same roles."""
    return {**only(parent, roles_in(parent) - roles_in(changes)), **changes}


def under(prefix: str, rows: Table) -> Rows:
    return {prefix + name: row for name, row in rows.items()}


def norms_plus(table: Table, family: Family, amount: float | None = None) -> Rows:
    """Return `table` with an amount added to the family's norms: by default, their own offset."""
    norms = family.roles_with(Trait.NORM) - family.roles_with(Trait.UNSHIFTED)
    amount = family.norm_offset if amount is None else amount
    return {n: plus(r, amount) if as_row(r).roles[0] in norms else r for n, r in table.items()}


FIELD = re.compile(r"\{(layer|layers|expert|prediction)([+-]\d{1,6})?\}")
SPELLINGS = re.compile(r"\{([^{}|]*)\|([^{}|]*)\}")


def fill(template: str, key: Key, layers: int) -> str:
    """Return the name that a template gives this tensor, in a model of so many layers."""
    layer = key.layer or 0
    values = {
        "layer": layer,
        "expert": key.expert or 0,
        "layers": layers,
        "prediction": layer - layers,
    }
    text, fields = _format(template, key.part)
    return text % tuple([values[field] + step for field, step in fields])


def for_layer(templates: Sequence[str], predicts: bool) -> list[str]:
    """Return those of a role's names that apply. A prediction layer takes its own, if any."""
    own = [name for name in templates if ("{prediction" in name) == predicts]
    return own or (list(templates) if predicts else [])


@cache
def _format(template: str, part: str) -> tuple[str, list[tuple[str, int]]]:
    """Return one part's spelling with `%d` for each field, and the fields with their offsets."""
    if not SPELLINGS.search(template):
        template += f".{{{WEIGHT}|{BIAS}}}"
    spelled = SPELLINGS.sub(r"\2" if part == BIAS else r"\1", template)
    fields = [(field, int(step or 0)) for field, step in FIELD.findall(spelled)]
    return FIELD.sub("%d", spelled.replace("%", "%%")), fields
