"""The mistakes that a row can have. A family's are found when it is defined."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from refold.model.part import EXPERT_AXIS
from refold.model.roles import Pattern
from refold.model.rows import FIELD, LABEL, REST, SPELLINGS, Row, as_row, in_order, roles_in
from refold.model.spelling import Spelling
from refold.model.traits import Trait


class Roles(NamedTuple):
    """A family's roles."""

    patterns: Mapping[str, Pattern]
    in_layers: Collection[str]
    in_mtp_layers: Collection[str]  # and in no other


def spelling_mistakes(spelling: Spelling, roles: Roles) -> list[str]:
    """Return a sentence for each mistake in a spelling of a family that has these roles."""
    mistakes: list[str] = []
    for table in (spelling.rows, *spelling.forms.values(), *spelling.older):
        idle = getattr(table, "idle", ())
        for name, row in ((name, as_row(row)) for name, row in table.items()):
            if name not in idle or roles.patterns.keys() >= {*row.roles}:
                mistakes += (f"{name}: {text}" for text in row_mistakes(name, row, roles))
    idle = getattr(spelling.rows, "idle", ())
    own = roles_in({name: row for name, row in spelling.rows.items() if name not in idle})
    for form, table in spelling.forms.items():
        if twice := sorted(own & roles_in(table)):
            mistakes.append(f"{twice[0]} is in `rows`, and the form {form} would replace it")
    return mistakes


def row_mistakes(name: str, row: Row, roles: Roles) -> list[str]:
    """Return a sentence for each mistake in one row, whose stored name is `name`."""
    if unknown := [role for role in row.roles if role not in roles.patterns]:
        return [f"there is no role {unknown[0]!r:.60}. This family has {', '.join(roles.patterns)}"]
    patterns = [roles.patterns[role] for role in row.roles]
    return [*_name_mistakes(name, row, roles), *_axis_mistakes(row, patterns)]


def _name_mistakes(name: str, row: Row, roles: Roles) -> Iterator[str]:
    name = name.replace(LABEL, "{nth}")  # which also tells layers apart
    role, fields = row.roles[0], {field for field, _ in FIELD.findall(name)}
    if set("{}") & set(SPELLINGS.sub("", FIELD.sub("", name))):
        yield "only {layer}, {layers}, {expert} and {weight|bias} may stand in braces"
    lone_table = roles.patterns[role].traits & Trait.LOOKUP  # which only one layer may have
    if role in roles.in_layers and not lone_table and fields <= {"layers", "expert"}:
        yield "each layer has this role, so {layer} belongs in the name"
    if "layer" in fields and role not in (*roles.in_layers, *roles.in_mtp_layers):
        yield "no layer has this role, so {layer} does not belong in the name"
    numbered = roles.patterns[role].traits & (Trait.EXPERT | Trait.NUMBERED)
    if ("expert" in fields) + row.stacked != bool(numbered):
        yield "a role of experts needs either {expert} or `stacked`, and no other role does"


def _axis_mistakes(row: Row, patterns: list[Pattern]) -> Iterator[str]:
    if row.plain:
        return
    axes = dict.fromkeys(axis for each in patterns for axis in (*each.outputs, *each.inputs))
    shaped = [axis for dim in row.shape for axis in dim if axis not in (REST, "1")]
    named = [*row.order, *shaped[row.stacked and shaped[:1] == [EXPERT_AXIS] :], row.within]
    if unknown := [axis for axis in named if axis and axis not in axes]:
        yield f"there is no axis {unknown[0]!r:.60}. Its roles have {' '.join(axes)}"
    elif len(set(row.order)) < len(row.order):
        yield "its order names an axis twice"
    elif row.per:
        in_turn = patterns[: len(patterns) - row.following]
        sides = (in_order(each.inputs if row.side else each.outputs, row.order) for each in in_turn)
        outer = {
            tuple(side[: side.index(row.per) + 1]) if row.per in side else () for side in sides
        }
        if len(outer) > 1 or () in outer:
            yield f"its roles do not all begin with the same axes up to {row.per}"
