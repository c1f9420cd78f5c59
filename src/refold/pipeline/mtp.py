"""MTP layers that a config declares and a checkpoint lacks, or that have no roles."""

import re
from dataclasses import replace

from refold.layouts.common.hf_model import HF
from refold.model.layer_names import MTP_COUNTS, stated_count
from refold.model.model import Model
from refold.model.traits import Trait, layer_in_name
from refold.tensors.notes import Notes

_MODULE = re.compile(r"(^|\.)mtp[._]")


def note_dropped(layout: str, notes: Notes) -> None:
    notes.add("lossy", f"Left out the MTP layers, which the {layout} layout does not hold.")


def note_absent(count: int, notes: Notes) -> None:
    notes.add(
        "warning",
        f"The config states {count} MTP layer{'s' * (count > 1)}, which the "
        "checkpoint lacks. It runs without, but cannot use them for speculative decoding.",
    )


def find_mtp_by_name(model: Model) -> list[str]:
    """Return the tensors of MTP layers that have no roles."""
    strays = set(model.strays) if stated_count(model.config, MTP_COUNTS) else set()
    return [
        name
        for name in model.extras
        if _MODULE.search(name)
        or name in model.supplied
        or (name in strays and (layer_in_name(name) or 0) >= model.layers)
    ]


def settle_mtp_layers(model: Model, new_layout: str | None, notes: Notes) -> Model:
    """Warn of absent MTP layers. For a new layout, keep only those that have roles."""
    declared = stated_count(model.config, MTP_COUNTS)
    by_name = set(find_mtp_by_name(model))
    with_roles = any(Trait.MTP in model.geometry[k].traits for k in reversed(model.tensors))
    if declared and not (by_name or with_roles):
        note_absent(declared, notes)
    if new_layout is None or (model.supplied and new_layout == HF):
        return model
    if by_name:
        note_dropped(new_layout, notes)
        extras = {name: tensor for name, tensor in model.extras.items() if name not in by_name}
        others = tuple(name for name in model.strays if name not in by_name)
        model = replace(model, extras=extras, strays=others)
    depth = model.known_family.tower.mtp_depth
    return model.with_facts(**{depth: 0}) if depth and not with_roles else model
