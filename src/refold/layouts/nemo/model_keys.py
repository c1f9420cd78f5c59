"""The model that a NeMo 1 adapter's model_config.yaml describes, which names no family."""

from dataclasses import replace

from refold.families.llama import LLAMA
from refold.model.family import Family
from refold.model.keys import ConfigKey, int_key, only_read
from refold.model.mapping.config_map import ConfigMap
from refold.model.part import Formula
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, MLP_NORM


def _size(fact: str, usual: Formula) -> ConfigKey:
    return replace(int_key(fact, None), decode=lambda size, f: {fact: size or usual(dict(f))})


def _number(fact: str) -> ConfigKey:
    """Return a key that may hold a reference to another, which is then passed over."""
    return only_read(
        ConfigKey(fact, decode=lambda v, _: {fact: v} if type(v) in (int, float) else {})
    )


SIZES = ConfigMap(
    {
        "num_layers": int_key("num_hidden_layers", required=True),
        "hidden_size": int_key("hidden_size", required=True),
        "ffn_hidden_size": _size("intermediate_size", lambda f: 4 * f["hidden_size"]),
        "num_attention_heads": int_key("num_attention_heads", required=True),
        "num_query_groups": _size("num_key_value_heads", lambda f: f["num_attention_heads"]),
        "kv_channels": _size("head_dim", lambda f: f["hidden_size"] // f["num_attention_heads"]),
    }
)
OTHER_KEYS = ConfigMap(  # no adapter depends on these, but some layouts restate them
    {
        "rotary_base": _number("rope_theta"),
        "layernorm_epsilon": _number("rms_norm_eps"),
        "max_position_embeddings": _number("max_position_embeddings"),
        "override_vocab_size": _number("vocab_size"),
    }
)
# An MLP without a gate, under the names that transformers gives to NVIDIA's own.
_UNGATED = replace(
    LLAMA,
    name="ungated",
    tower=decoder(ATTN_NORM, attention(), MLP_NORM, mlp(gated=False)),
    plain=LLAMA,
)


def assumed_family(*, gated: bool) -> Family:
    return LLAMA if gated else _UNGATED
