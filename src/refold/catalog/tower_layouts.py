"""Moving a multimodal model's other towers to and from any layout that spells them.

In a model they have transformers' names. A layout stores them by the `rows` of its spelling.
"""

from refold.basics.errors import RefoldError, listed
from refold.catalog import multimodal_of
from refold.catalog.towers import (
    TEXT_ONLY,
    described_towers,
    towers_of,
    with_towers,
    without_unused,
)
from refold.containers.documents import Document
from refold.model.mapping.assembly import Entry, assemble, disassemble, table_among
from refold.model.mapping.slots import slots
from refold.model.model import Model
from refold.model.rows import only
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors


def leave_out_unused(whole: Model, notes: Notes) -> Model:
    """Return a model without the tensors of its towers that nothing runs, and note them."""
    model = without_unused(whole)
    for name in (name for name in whole.extras if name not in model.extras):
        notes.add("info", "Left out, since the model never runs them", name)
    return model


def take_towers_apart(whole: Model, layout: str, notes: Notes) -> tuple[Model, list[Model]]:
    """Return a model without the tensors that nothing runs, and its towers by their roles."""
    model = leave_out_unused(whole, notes)
    towers = towers_of(model)
    for family in (tower.known_family for tower in towers):
        if not family.spellings(layout):
            raise RefoldError(f"The {layout} layout cannot hold a {family.name} tower. {TEXT_ONLY}")
    return model, towers


def tower_entries(tower: Model, layout: str) -> list[Entry]:
    """Return a tower's tensors as a layout stores them."""
    family = tower.known_family
    [entries] = disassemble(tower, only(family.spelling(layout).rows, family.roles), layout)
    return entries


def fill_tower(tower: Model, layout: str, left: Tensors) -> Model:
    """Return a described tower with its tensors, which are taken out of `left`."""
    spelling = tower.known_family.spelling(layout)
    table = table_among(tower, spelling, left)
    found = slots(table, tower.possible_keys(), tower.geometry, tower.layers)
    stored = {slot.name: left.pop(slot.name) for slot in found if slot.name in left}
    folds = (name.format(layer=n) for name in spelling.folds for n in range(tower.layers))
    for name in (*spelling.constants, *folds):
        left.pop(name, None)
    return assemble(tower, table, [stored])


def with_stored_towers(model: Model, outer: Document, layout: str, stored: Tensors) -> Model:
    """Return a language model inside the wrapper of the config `outer`, with these towers."""
    kind, left = multimodal_of(outer), dict(stored)
    towers = [fill_tower(tower, layout, left) for tower in described_towers(outer, model)]
    if left or kind is None:
        name = outer.get("model_type")
        raise RefoldError(f"refold knows no {listed(left, 3)} in a {name!s:.60} model.")
    return with_towers(model, towers, kind, outer)
