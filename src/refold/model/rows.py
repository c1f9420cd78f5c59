"""How a layout's stored tensors are made of roles. A table has no direction.

A name may hold the fields `{layer}`, `{expert}`, `{layers}` (the layer count), `{mtp}` (the
number of an MTP layer among those), `{mtp_layer}` (`{layer}`, in a row for MTP layers alone),
`{upper}` (the number of a layer in the upper half, among those) and `{nth}` (that of a layer among
those that have the role), each with an offset such as `{layer+1}`. `{label}` is the text that the
role's part gives. A name ends in `.weight` or `.bias` unless it spells the two itself, as in
`mlp1_{weight|bias}` or `gate_up_proj{|_bias}`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from refold.model.part import EXPERT_AXIS
from refold.model.roles import BIAS, WEIGHT, Key
from refold.model.value_maps import ValueMap, offset

LABEL = "{label}"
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
    column_bias: bool = False  # its bias is stored as [outputs, 1]
    chunks: str | None = (
        None  # its rows are saved as `shard_0`, `shard_1`...; this fact counts them
    )
    padded_to: str | None = None  # zeros fill it to as many rows as this fact gives
    following: int = 0  # so many of the last roles do not alternate, and follow the others whole

    @cached_property
    def plain(self) -> bool:
        """One role as it is. Most rows are, and a large model has 100,000 of them."""
        return self == Row(self.roles[:1])

    @property
    def shares_first_axis(self) -> bool:
        """Whether stacked experts follow each other in a dimension that has other axes too."""
        return (
            self.stacked
            and bool(self.shape)
            and len(self.shape[0]) > 1
            and self.shape[0][0] == EXPERT_AXIS
        )


Table = Mapping[str, Row | str]  # a plain string is a role stored as it is


class Rows(dict[str, Row | str]):
    """A table. `a | b` has the rows of `b` in place of those of `a` for the same roles."""

    idle: frozenset[str] = frozenset()  # names that a family may have no role for

    def __or__(self, changes: Table) -> Rows:  # type: ignore[override]
        rows = Rows({**only(self, roles_in(self) - roles_in(changes)), **changes})
        rows.idle = (self.idle - changes.keys()) | getattr(changes, "idle", frozenset())
        return rows


def shared(table: Table) -> Rows:
    """Return a table for several families, each of which takes the rows of its own roles."""
    rows = Rows(table)
    rows.idle = frozenset(table)
    return rows


def as_row(row: Row | str) -> Row:
    return Row((row,)) if isinstance(row, str) else row


def join(roles: str, *, per: str | None = None, then: str = "", inputs: bool = False) -> Row:
    """Store roles one after another, or in turn at each step of `per`. Those in `then` follow."""
    return Row(tuple(f"{roles} {then}".split()), per, side=int(inputs), following=len(then.split()))


def order(row: Row | str, axes: str, *, within: str | None = None) -> Row:
    """Store these axes in this order; with `within`, only in the first step of that axis."""
    return replace(as_row(row), order=tuple(axes.split()), within=within)


def shaped(row: Row | str, pattern: str) -> Row:
    """Store the values, in the order that they have, in these dimensions: `... | 1 | kernel`.

    With `expert` as the first axis, one tensor holds every expert.
    """
    shape = tuple(tuple(dim.split()) for dim in pattern.split("|"))
    return replace(
        as_row(row), shape=shape, stacked=as_row(row).stacked or shape[0][0] == EXPERT_AXIS
    )


def stored(row: Row | str, pattern: str) -> Row:
    """Store the axes in this order and in these dimensions: `head | kv_rank | nope`.

    The inputs must stay together. Outputs may come before and after them.
    """
    named = pattern.replace("|", " ").split()
    axes = (axis for axis in named[named[0] == EXPERT_AXIS :] if axis not in (REST, "1"))
    return shaped(order(row, " ".join(axes)), pattern)


def transposed(row: Row | str) -> Row:
    return replace(as_row(row), transposed=True)


def scalar(row: Row | str) -> Row:
    return replace(as_row(row), scalar=True)


def stack(row: Row | str) -> Row:
    return replace(as_row(row), stacked=True)


def with_column_bias(row: Row | str) -> Row:
    return replace(as_row(row), column_bias=True)


def in_chunks(row: Row | str, *, counted_by: str) -> Row:
    return replace(as_row(row), chunks=counted_by)


def padded(row: Row | str, *, to: str) -> Row:
    return replace(as_row(row), padded_to=to)


def mapped(row: Row | str, values: ValueMap) -> Row:
    return replace(as_row(row), values=values)


def plus(row: Row | str, amount: float) -> Row:
    return mapped(row, offset(amount)) if amount else as_row(row)


def interleaved(row: Row | str) -> Row:
    """Store rotary pairs side by side, as in Meta's files, instead of half a head apart."""
    return order(row, "freq half")


def in_order(axes: Sequence[str], order: Sequence[str]) -> list[str]:
    """Return `axes`, with those that `order` names put in that order, in the places they had."""
    moved = iter([axis for axis in order if axis in axes])
    return [next(moved) if axis in order else axis for axis in axes]


def roles_in(table: Table) -> set[str]:
    return {role for row in table.values() for role in as_row(row).roles}


def only(table: Table, roles: Collection[str]) -> Rows:
    """Return the rows that hold nothing but these roles."""
    rows = Rows({n: row for n, row in table.items() if all(r in roles for r in as_row(row).roles)})
    rows.idle = getattr(table, "idle", frozenset())
    return rows


def without(table: Table, roles: str) -> Rows:
    """Return the rows that hold none of these roles."""
    return only(table, roles_in(table) - set(roles.split()))


def overlay(parent: Table, changes: Table) -> Rows:
    """Return `parent`, with `changes` in place of its rows for the same roles."""
    return Rows(parent) | changes


def under(prefix: str, rows: Table) -> Rows:
    return Rows({prefix + name: row for name, row in rows.items()})


FIELD = re.compile(r"\{(layer|layers|expert|mtp|mtp_layer|upper|nth)([+-]\d{1,6})?\}")
SPELLINGS = re.compile(r"\{([^{}|]*)\|([^{}|]*)\}")


def fill(template: str, key: Key, layers: int, nth: int = 0) -> str:
    """Return the name that a template gives this tensor, in a model of so many layers."""
    layer = key.layer or 0
    values = {
        "layer": layer,
        "expert": key.expert or 0,
        "layers": layers,
        "mtp": layer - layers,
        "mtp_layer": layer,
        "upper": layer - layers // 2,
        "nth": nth,
    }
    text, fields = _format(template, key.part)
    return text % tuple([values[field] + step for field, step in fields])


def for_layer(templates: Sequence[str], layer: int | None, layers: int) -> list[str]:
    """Return those of a role's names that apply. An MTP or upper layer takes its own, if any."""
    place = layer or 0
    mtp, upper = ([name for name in templates if field in name] for field in ("{mtp", "{upper"))
    own = mtp if place >= layers else upper if place >= layers // 2 else []
    return own or [name for name in templates if name not in mtp + upper]


@cache
def _format(template: str, part: str) -> tuple[str, list[tuple[str, int]]]:
    """Return one part's spelling with `%d` for each field, and the fields with their offsets."""
    if not SPELLINGS.search(template):
        template += f".{{{WEIGHT}|{BIAS}}}"
    spelled = SPELLINGS.sub(r"\2" if part == BIAS else r"\1", template)
    fields = [(field, int(step or 0)) for field, step in FIELD.findall(spelled)]
    return FIELD.sub("%d", spelled.replace("%", "%%")), fields
