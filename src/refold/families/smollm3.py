"""SmolLM3: a Llama with no positions in every fourth layer."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import PAIRS, InGguf
from refold.families.common.hf import LLAMA_BIASES
from refold.families.llama import TOWER
from refold.model.config import Config
from refold.model.family import Family
from refold.model.parts.positions import FULL, SLIDING


def _derived(facts: Config) -> Config:
    """`no_rope_layers` has a 1 for each layer that does rotate."""
    period, depth = facts["no_rope_layer_interval"], facts["num_hidden_layers"]
    rotates = facts["no_rope_layers"] or [int((i + 1) % period > 0) for i in range(depth)]
    other = SLIDING if facts["use_sliding_window"] and facts["sliding_window"] else FULL
    kinds = facts["layer_types"] or [FULL if flag else other for flag in rotates[:depth]]
    return {"no_rope_layers": rotates[:depth], "layer_types": kinds}


SMOLLM3 = Family(
    "smollm3",
    "SmolLM3ForCausalLM",
    TOWER,
    defaults(vocab=128256, hidden=2048, layers=36, heads=16, kv_heads=4, context=32768, tied=True)
    | {"rope_theta": 2e6, "no_rope_layers": None, "no_rope_layer_interval": 4}
    | {"use_sliding_window": False, "sliding_window": None, "layer_types": None},
    (InGguf("smollm3", PAIRS),),
    biases=LLAMA_BIASES,
    derive=_derived,
)

FAMILIES = [SMOLLM3]
