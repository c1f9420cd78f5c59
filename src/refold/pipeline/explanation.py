"""What `refold explain` says of a family: its roles, and how each layout stores and runs it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from refold.catalog.towers import described_towers
from refold.layouts.common.layout import Layout
from refold.layouts.mlx.names import MLX, MLX_VLM
from refold.model.assumptions import DEFAULT, Assumption, as_assumptions
from refold.model.config import ABSENT
from refold.model.family import LAYOUTS
from refold.model.keys import as_keys
from refold.model.model import Model
from refold.model.multimodal import Multimodal
from refold.model.roles import Pattern
from refold.model.rows import Row, as_row
from refold.model.spelling import Spelling

_HEADS = {
    "stored": "needs the head stored, even if it is tied",
    "tied": "always ties the head to the embedding",
    "copied": "always ties the head to the embedding, and needs that stored twice",
    "none": "runs the model without a head",
}


def explain(
    model: Model, kinds: Sequence[Multimodal], layouts: Sequence[Layout[Any]], *, sized: bool
) -> dict[str, Any]:
    """Describe a model's family. If `sized`, give only the model's roles, with their sizes.

    `kinds` are the multimodal models that it may lie in, whose `towers` are described too.
    """
    family, names = model.known_family, [layout.name for layout in layouts]
    held = [(layout.name, each) for layout in layouts for each in layout.spellings(family)]
    inside = [kind.mlx[family.name] for kind in kinds[:1] if family.name in kind.mlx]
    held += [(MLX, replace(each, name=MLX_VLM)) for each in inside if MLX in names]
    towers = [Model(tower, {}) for kind in kinds for tower in kind.towers]
    if sized:
        towers = described_towers(model.origin.config or {}, model)
    described = (_explain_tower(tower, names, sized) for tower in towers)
    return _explain_family(model, held, sized) | {"towers": list(described)}


def _explain_tower(tower: Model, layouts: Sequence[str], sized: bool) -> dict[str, Any]:
    family = tower.known_family
    held = [(name, each) for name in LAYOUTS if name in layouts for each in family.spellings(name)]
    return _explain_family(tower, held, sized) | {"section": family.section}


def _explain_family(
    model: Model, held: Sequence[tuple[str, Spelling]], sized: bool
) -> dict[str, Any]:
    family = model.known_family
    sizes = _axis_sizes(model) if sized else dict.fromkeys(family.roles)
    return {
        "family": family.name,
        "architecture": family.architecture,
        "releases": list(family.releases),
        "roles": {
            role: {"axes": _axes(pattern), "sizes": sizes[role]}
            for role, pattern in family.roles.items()
            if role in sizes
        },
        "layouts": [{"layout": name} | _spelling(each) for name, each in held],
    }


def _axis_sizes(model: Model) -> dict[str, Any]:
    """Return the sizes of each role's axes, in the first layer that has it."""
    found: dict[str, Any] = {}
    for roles in model.geometry.by_layer.values():
        for name, role in roles.items():
            experts = {"expert": role.experts} if role.experts else {}
            found.setdefault(name, experts | dict((*role.axes.outputs, *role.axes.inputs)))
    return found


def _axes(pattern: Pattern) -> str:
    sides = (side for side in (pattern.outputs, pattern.inputs) if side)
    return " | ".join(" ".join(a + "*" * (a in pattern.cut) for a in side) for side in sides)


def _spelling(spelling: Spelling) -> dict[str, Any]:
    rows = {name: as_row(row) for name, row in spelling.rows.items()}
    assumes = {name: _assumption(each) for name, each in as_assumptions(spelling.assumes).items()}
    if spelling.head in _HEADS:
        assumes["head"] = _HEADS[spelling.head]
    return {
        "name": spelling.name,
        "engine": spelling.engine,
        "tensors": [
            {"name": name, "roles": list(row.roles), "order": _order(row)}
            for name, row in rows.items()
        ],
        "keys": {name: key.fact for name, key in as_keys(spelling.keys).items()},
        "assumes": assumes,
    }


def _order(row: Row) -> str:
    """Say how a stored tensor differs from its role, as the role's axes describe it."""
    in_turn = len(row.roles) - row.following
    joined = ", ".join(row.roles[:in_turn])
    named = tuple(axis for dimension in row.shape for axis in dimension if axis in row.order)
    steps = [
        len(row.roles) > 1 and row.per and f"{joined} in turn for each {row.per}",
        len(row.roles) > 1 and not row.per and ", then ".join(row.roles),
        row.following and f"then {', then '.join(row.roles[in_turn:])}",
        row.side and "side by side",
        row.order and row.order != named and f"axes in the order {' '.join(row.order)}",
        row.within and f"only in the first {row.within}",
        row.shape and f"as {' | '.join(map(' '.join, row.shape))}",
        row.transposed and "transposed",
        row.stacked and "all experts in one tensor",
        row.values and f"values {row.values.name}",
        row.chunks and f"in {row.chunks} parts",
        row.padded_to and f"padded to {row.padded_to} rows",
    ]
    return "; ".join(step for step in steps if isinstance(step, str) and step)


def _assumption(assumption: Assumption) -> str:
    """Say what an engine assumes, and what refold does with a model that differs."""
    if assumption.unused:
        return "changes nothing there, and is kept for the way back"
    if assumption.broken:
        claim = assumption.text
    elif assumption.value is ABSENT and assumption.scales:
        return "is expected in the weights, so refold multiplies them"
    elif assumption.value is ABSENT:
        claim = "is ignored"
    elif assumption.value is DEFAULT:
        claim = "is the family's default"
    elif callable(assumption.value):
        claim = "follows from the other facts"
    else:
        claim = f"is {json.dumps(assumption.value)}"
    remedies = {
        "mended in the weights": assumption.scales,
        "mended by a shorter context": assumption.reach,
        "mended as another family": assumption.instead,
        "harmless": assumption.harmless,
        "only in older builds": assumption.mended_upstream,
    }
    return claim + next((f" ({text})" for text, applies in remedies.items() if applies), "")
