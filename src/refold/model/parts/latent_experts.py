"""Experts that work in a narrower space than the rest of the model."""

from dataclasses import replace

from refold.model.part import Part, roles
from refold.model.roles import Pattern
from refold.model.traits import Trait


def _narrow_pattern(pattern: Pattern) -> Pattern:
    outputs, inputs = (
        tuple("latent" if axis == "hidden" else axis for axis in side)
        for side in (pattern.outputs, pattern.inputs)
    )
    return replace(pattern, outputs=outputs, inputs=inputs)


def in_latent_space(experts: Part, size: str) -> Part:
    """Return these experts between two projections. The router still sees the hidden state."""
    held = {
        name: _narrow_pattern(pattern) if Trait.EXPERT in pattern.traits else pattern
        for name, pattern in experts.roles.items()
    }
    ends = roles(latent_down="latent | hidden", latent_up="hidden | latent")
    return replace(experts, roles=ends | held, axes={**experts.axes, "latent": size})
