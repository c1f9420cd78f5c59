"""Kinds of model that several of llama.cpp's architectures get wrong."""

from refold.families.common.gguf import Limit
from refold.model.parts.positions import SLIDING

# llama.cpp has one GELU, read from a table that is coarser than the differences between these.
# An architecture with this limit keeps `hidden_act` for the way back.
ANY_GELU = Limit(
    lambda facts: facts["hidden_act"] not in ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
    "always uses GELU, and this model has another activation",
)
NEEDS_WINDOW = Limit(
    lambda facts: not facts["sliding_window"] or SLIDING not in facts["layer_types"],
    "needs a layer with a sliding window, and this model has none",
)


def needs_biases(switch: str) -> Limit:
    return Limit(lambda facts: not facts[switch], f"needs biases, and this model's {switch} is off")
