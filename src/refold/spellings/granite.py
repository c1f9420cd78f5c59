"""The GGUF keys of the four multipliers that every Granite has."""

from dataclasses import replace

from refold.model.config import Config, Facts
from refold.model.keys import Keys, computed, float_key, written, zero_is


def _decode_scale(scale: float, facts: Facts) -> Config:
    if not scale:
        size = facts.get("head_dim") or facts["hidden_size"] // facts["num_attention_heads"]
        scale = size**-0.5
    return {"attention_multiplier": scale}


GGUF_KEYS: Keys = {
    "attention.scale": replace(float_key("attention_multiplier", 0.0), decode=_decode_scale),
    "embedding_scale": zero_is(1.0, float_key("embedding_multiplier")),
    "residual_scale": zero_is(1.0, float_key("residual_multiplier")),
    "logit_scale": float_key("logits_scaling"),
    "rope.scaling.finetuned": computed(True, bool),  # false turns rotary positions off
}


# transformers takes the usual scale where the config has none.
MLX_KEYS: Keys = {
    "attention_multiplier": written(lambda f: f["attention_multiplier"] or f["head_dim"] ** -0.5)
}
