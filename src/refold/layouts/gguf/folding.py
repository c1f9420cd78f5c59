"""Multipliers that a family's code applies, and that llama.cpp expects to find in the weights."""

from collections.abc import Mapping
from dataclasses import replace

from refold.basics.errors import RefoldError, listed
from refold.families.common.gguf_architectures import Architecture
from refold.model.model import Model
from refold.model.roles import EMBED, HEAD
from refold.tensors.scaled import scaled


def multipliers(architecture: Architecture, model: Model) -> Mapping[str, float]:
    """Return the multiplier of each role whose multiplier is not 1."""
    formula = architecture.spelling.folded
    try:
        found = {role: float(x) for role, x in formula(model.facts).items()} if formula else {}
    except (TypeError, ValueError) as error:
        raise RefoldError(f"The config's multipliers cannot be right ({error}).") from error
    if lost := [role for role, factor in found.items() if not factor]:
        raise RefoldError(f"The config multiplies {listed(lost)} by 0, which cannot be undone.")
    return {role: factor for role, factor in found.items() if factor != 1}


def folded(model: Model, architecture: Architecture) -> Model:
    """Return a model whose tensors are as llama.cpp stores them."""
    return _multiplied(model, multipliers(architecture, model))


def unfolded(model: Model, architecture: Architecture) -> Model:
    """The inverse of `folded`."""
    factors = multipliers(architecture, model)
    return _multiplied(model, {role: 1 / factor for role, factor in factors.items()})


def _multiplied(model: Model, factors: Mapping[str, float]) -> Model:
    if not factors:
        return model
    if factors.get(EMBED.role) != factors.get(HEAD.role):
        model = model.with_head()
    changed = {k: scaled(t, factors[k.role]) for k, t in model.tensors.items() if k.role in factors}
    return replace(model, tensors=model.tensors | changed)
