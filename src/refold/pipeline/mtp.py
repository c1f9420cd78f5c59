"""Which MTP layers a job keeps. They only draft, so a model computes the same without them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from refold.layouts.common.hf_model import HF
from refold.layouts.common.layout import Layout
from refold.model.layer_names import MTP_COUNTS, stated_count
from refold.model.model import Model
from refold.model.roles import Key
from refold.model.traits import Trait, layer_in_name
from refold.tensors.notes import Notes

_MODULE = re.compile(r"(^|\.)mtp[._]")
_JOINING = ".eh_proj."  # in the name by which an MTP layer differs from any other


def find_mtp_keys(model: Model) -> list[Key]:
    """Return the tensors of MTP layers that have roles."""
    depth = model.layers
    return [key for key in model.tensors if (key.layer or 0) >= depth]


def find_mtp_by_name(model: Model) -> list[str]:
    """Return the tensors of MTP layers that have no roles."""
    declared = stated_count(model.config, MTP_COUNTS)
    layers = {name: layer_in_name(name) or 0 for name in model.strays}
    joining = {layer for name, layer in layers.items() if _JOINING in name}
    further = {n for n, at in layers.items() if at >= model.layers and (declared or at in joining)}
    return [n for n in model.extras if _MODULE.search(n) or n in model.supplied or n in further]


def settle_mtp_layers(
    model: Model, target: Layout[Any], overrides: Mapping[str, Any], notes: Notes
) -> Model:
    """Return the model with those MTP layers that were asked for, or that the target holds."""
    asked = [overrides[key] for key in MTP_COUNTS if key in overrides]
    by_name, keys = find_mtp_by_name(model), find_mtp_keys(model)
    if asked and not any(asked):
        if by_name or keys:
            notes.add("lossy", "Left out the MTP layers, as --set asks.")
        return _without_keys(_without_names(model, by_name), keys)
    declared = stated_count(model.config, MTP_COUNTS)
    if declared and not (by_name or keys):
        notes.add(
            "warning",
            f"The config states {declared} MTP layer{'s' * (declared > 1)}, which the "
            "checkpoint lacks. It runs without, but cannot use them for speculative decoding.",
        )
    renames = model.origin.names != target.names
    if target.names == HF if model.supplied else not renames:
        return model
    unheld = f"Left out the MTP layers, which the {target.name} layout does not hold."
    if by_name:
        notes.add("lossy", unheld)
        model = _without_names(model, by_name)
    if keys and renames:
        family = model.known_family
        depth = str(family.tower.mtp_depth)
        needed = family.mtp_roles - family.roles_with(Trait.OPTIONAL)
        if not needed <= set(target.auxiliary_roles(family)):
            notes.add("lossy", unheld)
        elif not asked and (reason := target.why_no_mtp(model)):
            remedy = f"To keep them, give --set {depth}={model.facts[depth]}"
            notes.add("lossy", f"Left out the MTP layers, since {reason}. {remedy}.")
        else:
            return model
    return _without_keys(model, keys) if renames or not keys else model


def _without_names(model: Model, names: list[str]) -> Model:
    dropped = set(names)
    extras = {name: tensor for name, tensor in model.extras.items() if name not in dropped}
    return replace(model, extras=extras, strays=tuple(n for n in model.strays if n not in dropped))


def _without_keys(model: Model, keys: list[Key]) -> Model:
    """Return the model without its MTP layers, which these keys are, and with a count of 0."""
    dropped, depth = set(keys), model.known_family.tower.mtp_depth
    kept = {key: tensor for key, tensor in model.tensors.items() if key not in dropped}
    model = replace(model, tensors=kept, widened=model.widened - dropped)
    return model.with_facts(**{depth: 0}) if depth else model
