"""What models of both llama.cpp and mlx-lm assume."""

from refold.model.assumptions import Assumptions, wrong_if
from refold.model.config import Facts
from refold.model.parts.decoder import CAUSAL
from refold.model.parts.feed_forward import MLP_KINDS
from refold.model.parts.positions import FULL

ALL_SPARSE: Assumptions = {
    MLP_KINDS: wrong_if(lambda facts: "dense" in facts[MLP_KINDS], "needs experts in every layer")
}

A_FULL_LAYER: Assumptions = {
    "layer_types": wrong_if(
        lambda facts: FULL not in facts["layer_types"], "needs a layer with full attention"
    )
}

ONLY_CAUSAL: Assumptions = {
    CAUSAL: wrong_if(lambda facts: facts.get(CAUSAL) is False, "is causal, and this model is not")
}

# One of the two has 1e-6 there. Releases have at most 1e-5, which is lost beside a mean square.
SMALL_EPS: Assumptions = {
    "inner_norm_eps": wrong_if(
        lambda facts: facts["rms_norm_eps"] > 1.001e-5,
        "and transformers disagree on whether rms_norm_eps holds for the norms inside attention",
    )
}


def _rotates_an_odd_number(facts: Facts) -> bool:
    fractions = (facts.get(key) for key in ("partial_rotary_factor", "rope_local_rotary_factor"))
    return any(int(facts["head_dim"] * each) % 2 for each in fractions if each and each < 1)


ROTATES_PAIRS: Assumptions = {
    "rotary_size": wrong_if(_rotates_an_odd_number, "cannot rotate an odd number of channels")
}
