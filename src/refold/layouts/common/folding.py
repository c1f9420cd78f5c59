"""Multipliers that a family's code applies, and that an engine needs to find in the weights."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from refold.basics.errors import RefoldError, listed
from refold.model.assumptions import Assumptions, as_assumptions
from refold.model.config import ABSENT, Config
from refold.model.model import Model
from refold.model.roles import EMBED, HEAD
from refold.model.traits import Trait
from refold.tensors.computed import shift
from refold.tensors.scaled import scale_tensor

FOLDED = "folded"  # among a file's kept facts: the names of the mends that scaled its weights
Factors = Mapping[str | tuple[str, int | None], float]  # by role, or by role and layer


def find_factors(assumes: Assumptions, model: Model, mends: Collection[str] = ()) -> Factors:
    """Return each role's factor that is not 1: from these mends, and those that always apply."""
    factors: dict[str | tuple[str, int | None], float] = {}
    for name, each in as_assumptions(assumes).items():
        if each.scales and (name in mends or (each.value is ABSENT and not each.broken)):
            try:
                for role, factor in each.scales(model.facts).items():
                    factors[role] = factors.get(role, 1) * float(factor)
            except (TypeError, ValueError, LookupError, ArithmeticError) as error:
                raise RefoldError(f"The config's {name} cannot be right ({error}).") from error
    if lost := [str(role) for role, factor in factors.items() if not factor]:
        raise RefoldError(f"The config multiplies {listed(lost)} by 0, which cannot be undone.")
    return {role: factor for role, factor in factors.items() if factor != 1}


def stored_factors(assumes: Assumptions, model: Model, kept: Config) -> Factors:
    """Return the factors that a file with these kept facts has in its weights."""
    mends = kept.get(FOLDED)
    return find_factors(assumes, model, mends if isinstance(mends, list) else ())


def fold(model: Model, factors: Factors) -> Model:
    """Return the model with the weights of each role multiplied by its factor."""
    if not factors:
        return model
    if factors.get(EMBED.role) != factors.get(HEAD.role):
        model = model.with_head()
    changed = {}
    for key, tensor in model.tensors.items():
        if factor := factors.get((key.role, key.layer)) or factors.get(key.role):
            # A norm multiplies by its weight plus the family's offset, so that sum is scaled.
            offset = model.known_family.norm_offset * (Trait.NORM in model.traits(key))
            changed[key] = shift(scale_tensor(shift(tensor, offset), factor), -offset)
    return replace(model, tensors=model.tensors | changed)


def unfold(model: Model, factors: Factors) -> Model:
    return fold(model, {role: 1 / factor for role, factor in factors.items()})
