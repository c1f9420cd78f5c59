"""Granite: a Llama with four multipliers."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.hf import LLAMA_BIASES
from refold.families.llama import GGUF, TOWER
from refold.mapping.config_map import computed, real, zero_is
from refold.model.family import Family

MULTIPLIERS = (
    "embedding_multiplier",
    "residual_multiplier",
    "attention_multiplier",
    "logits_scaling",
)
KEYS = {
    "attention.scale": replace(
        real("attention_multiplier", 0.0),
        decode=lambda scale, facts: {
            "attention_multiplier": scale
            or (facts.get("head_dim") or facts["hidden_size"] // facts["num_attention_heads"])
            ** -0.5
        },
    ),
    "embedding_scale": zero_is(1.0, real("embedding_multiplier")),
    "residual_scale": zero_is(1.0, real("residual_multiplier")),
    "logit_scale": real("logits_scaling"),
    "rope.scaling.finetuned": computed(True, bool),  # false turns rotary positions off
}

GRANITE = Family(
    "granite",
    "GraniteForCausalLM",
    TOWER,
    defaults() | dict.fromkeys(MULTIPLIERS, 1.0),
    (replace(GGUF, name="granite", keys=KEYS),),
    biases=LLAMA_BIASES,
)

FAMILIES = [GRANITE]
