"""The four multipliers that every Granite has, and their GGUF keys."""

from dataclasses import replace

from refold.model.config import Config
from refold.model.mapping.config_map import Facts, computed, real, zero_is

_NAMES = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
DEFAULTS = dict.fromkeys(_NAMES, 1.0)


def _stated_or_usual(scale: float, facts: Facts) -> Config:
    if not scale:
        size = facts.get("head_dim") or facts["hidden_size"] // facts["num_attention_heads"]
        scale = size**-0.5
    return {"attention_multiplier": scale}


GGUF_KEYS = {
    "attention.scale": replace(real("attention_multiplier", 0.0), decode=_stated_or_usual),
    "embedding_scale": zero_is(1.0, real("embedding_multiplier")),
    "residual_scale": zero_is(1.0, real("residual_multiplier")),
    "logit_scale": real("logits_scaling"),
    "rope.scaling.finetuned": computed(True, bool),  # false turns rotary positions off
}
