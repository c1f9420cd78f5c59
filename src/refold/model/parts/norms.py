"""Norms. A tower has one style for all of them, and each norm is only a role."""

from refold.model.part import Part, roles
from refold.model.traits import Trait

NORM_OFFSET = "norm_offset"


def norm(role: str, traits: Trait = Trait.NONE) -> Part:
    """Return a norm over the hidden channels."""
    return Part(roles(Trait.NORM | traits, **{role: "hidden"}), {"hidden": "hidden_size"})


def rms_norms(offset: float = 0.0) -> Part:
    """Return the style of a tower whose RMS norms multiply by their weight plus `offset`."""
    return Part(facts=("rms_norm_eps",), code={NORM_OFFSET: offset} if offset else {})


RMS_NORMS = rms_norms()
LAYER_NORMS = Part(facts=("layer_norm_eps",), code={"norm_kind": "layer_norm"})
ATTN_NORM, ATTN_OUT_NORM = norm("attn_norm"), norm("attn_out_norm")
MLP_NORM, MLP_OUT_NORM = norm("mlp_norm"), norm("mlp_out_norm")
FINAL_NORM = norm("final_norm")
