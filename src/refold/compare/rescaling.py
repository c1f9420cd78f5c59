"""Quantizers that move a scale for each channel from one tensor into its neighbour."""

from collections.abc import Sequence

from refold.compare.judging import Outcome
from refold.compare.pair import Pair
from refold.model.model import Model

_EXPERTS = {"expert_gate", "expert_up", "expert_down"}
_AFTER_A_NORM = {"attn_norm", "mlp_norm", "q", "k", "v", "gate", "up"}
_METHODS = {  # the start of a type's name: (the method, the roles that it rescales)
    "SMOOTHQUANT": ("SmoothQuant", _AFTER_A_NORM),
    "AWQ": ("AWQ", _AFTER_A_NORM | _EXPERTS | {"o", "down", "router"}),
}


def explain_rescaling(a: Model, b: Model, pairs: Sequence[Pair], outcome: Outcome) -> None:
    """Such tensors do differ, so they stay mismatches; but nobody made a mistake."""
    for mark, (method, roles) in _METHODS.items():
        in_a, in_b = (
            any(t.codec.name.startswith(mark) for t in (*m.tensors.values(), *m.extras.values()))
            for m in (a, b)
        )
        if in_a == in_b or not outcome.beyond_tolerance:
            continue
        outcome.warnings.append(
            f"{'A' if in_a else 'B'} was quantized by {method}, which moves a scale for each "
            "channel between the norms and the matrices. They then differ from the original's "
            "even if the model computes nearly the same, so compare outputs instead."
        )
        rescaled = {pair.name for pair in pairs if pair.key and pair.key.role in roles}
        for mismatch in outcome.mismatches:
            if mismatch["kind"] in ("values", "scaled") and mismatch["name"] in rescaled:
                mismatch["detail"] = f"as expected after {method}'s rescaling"
