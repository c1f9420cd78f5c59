"""The metadata keys that llama.cpp's architectures share, each after the architecture's name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from refold.basics import limits
from refold.basics.errors import RefoldError
from refold.model.config import ABSENT, Config
from refold.model.mapping.config_map import ConfigKey, Facts, computed, flag, real, whole, zero_is
from refold.model.part import count
from refold.model.parts.decoder import CAUSAL
from refold.model.parts.positions import FULL, SLIDING, full_every, rotary_fraction

Keys = Mapping[str, ConfigKey | None]
# Unlike the others, this key does not follow the architecture's name.
TOKEN_TYPE_COUNT = "tokenizer.ggml.token_type_count"
_LAYERS, _WINDOW = "num_hidden_layers", "sliding_window"


def _share(facts: Facts) -> int:
    return int(facts["hidden_size"] // facts["num_attention_heads"])


def _head_size(size: int, facts: Facts) -> Config:
    usual = (size or _share(facts)) == _share(facts) and "head_dim" not in facts
    return {} if usual else {"head_dim": size or _share(facts)}


def _rotated(rotated: int, facts: Facts) -> Config:
    size = facts.get("head_dim") or _share(facts)
    if "partial_rotary_factor" in facts and rotated <= size:
        return {"partial_rotary_factor": rotary_fraction(rotated or size, size)}
    if rotated not in (0, size):
        raise RefoldError(
            f"The GGUF rotates {rotated} of a head's {size} values, which this family cannot."
        )
    return {}


USUAL_KEYS: Keys = {
    "block_count": replace(
        whole(_LAYERS, required=True),
        decode=lambda layers, _: {_LAYERS: count({_LAYERS: layers}, _LAYERS, limits.LAYERS)},
    ),
    "embedding_length": whole("hidden_size", required=True),
    "feed_forward_length": whole("intermediate_size", required=True),
    "attention.head_count": whole("num_attention_heads", required=True),
    "attention.layer_norm_rms_epsilon": real("rms_norm_eps"),
    "attention.layer_norm_epsilon": real("layer_norm_eps"),
    "context_length": ConfigKey(
        "max_position_embeddings", int, encode=lambda f: f["max_position_embeddings"] or 2048
    ),
    "vocab_size": whole("vocab_size"),
    "attention.head_count_kv": replace(
        whole("num_key_value_heads", 0),
        decode=lambda groups, f: {"num_key_value_heads": groups or f["num_attention_heads"]},
    ),
    "attention.key_length": replace(whole("head_dim", 0), decode=_head_size),
    "attention.value_length": computed(lambda facts: facts["head_dim"]),
    "rope.dimension_count": ConfigKey(
        "rope_theta",
        int,
        0,
        encode=lambda facts: int(facts["head_dim"] * facts.get("partial_rotary_factor", 1)),
        decode=_rotated,
    ),
    "rope.freq_base": real("rope_theta", 10000.0),
    "attention.causal": ConfigKey(
        CAUSAL,
        bool,
        encode=lambda facts: False if facts.get(CAUSAL) is False else ABSENT,
        decode=lambda causal, _: {} if causal else {CAUSAL: False},
    ),
}
EXPERT_COUNTS: Keys = {
    "expert_count": whole("num_local_experts", required=True),
    "expert_used_count": whole("num_experts_per_tok", required=True),
}
EXPERTS: Keys = {
    **EXPERT_COUNTS,
    "expert_feed_forward_length": whole("moe_intermediate_size", required=True),
}
ROUTING: Keys = {
    "leading_dense_block_count": whole("first_k_dense_replace", 0),
    "expert_shared_count": whole("n_shared_experts", 0),
    "expert_group_count": zero_is(1, whole("n_group")),
    "expert_group_used_count": zero_is(1, whole("topk_group")),
    "expert_weights_scale": zero_is(1.0, real("routed_scaling_factor")),
    "expert_weights_norm": flag("norm_topk_prob", False),
}
SOFTMAX, SIGMOID = 1, 2  # values of `expert_gating_func`
WINDOW = ConfigKey(
    _WINDOW,
    int,
    0,
    encode=lambda f: f[_WINDOW] or 0,
    decode=lambda size, _: {_WINDOW: size or None},
)


def windows(period: int, size: int | None = None) -> Keys:
    """Keys for a window in all but each `period`-th layer. Both values are llama.cpp's defaults."""

    def window(stored: int, facts: Facts) -> Config:
        if stored or size:
            return {_WINDOW: stored or size}
        return {_WINDOW: facts[_WINDOW], "layer_types": [FULL] * facts[_LAYERS]}

    def stored_period(facts: Facts) -> Any:
        kinds = facts["layer_types"]
        usual = kinds == full_every(period, {_LAYERS: len(kinds)})
        return ABSENT if usual else [*kinds, FULL].index(FULL) + 1

    def layer_types(pattern: Any, facts: Facts) -> Config:
        if isinstance(pattern, list) and not facts.get("layer_types"):
            return {"layer_types": [SLIDING if pattern[i] else FULL for i in range(facts[_LAYERS])]}
        return {"layer_types": full_every(pattern or facts[_LAYERS] + 1, dict(facts))}

    return {
        "attention.sliding_window": replace(WINDOW, decode=window),
        "attention.sliding_window_pattern": ConfigKey(
            "layer_types", None, period, encode=stored_period, decode=layer_types
        ),
    }


def rope_sections(*, interleaved: bool) -> ConfigKey:
    """How many rotary pairs follow time, height and width. llama.cpp wants a fourth number."""
    order = {"rope_scaling.mrope_interleaved": True} if interleaved else {}
    return ConfigKey(
        "rope_scaling.mrope_section",
        list,
        encode=lambda facts: [*facts["rope_scaling"]["mrope_section"], 0][:4],
        decode=lambda sections, _: {"rope_scaling.mrope_section": sections[:3], **order},
    )
