"""The metadata keys that llama.cpp's architectures share, each after the architecture's name."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from refold.basics import limits
from refold.basics.errors import RefoldError
from refold.model import layer_keys
from refold.model.config import ABSENT, Config, Facts
from refold.model.keys import ConfigKey, Keys, computed, float_key, int_key, only_read, written
from refold.model.part import count
from refold.model.parts.decoder import CAUSAL
from refold.model.parts.positions import FULL, SLIDING, full_every, rotary_fraction
from refold.tensors.tensor import Tensors

# Unlike the others, these two do not follow the architecture's name.
TOKEN_TYPE_COUNT, PRE_TOKENIZER = "tokenizer.ggml.token_type_count", "tokenizer.ggml.pre"
TENSORS = "tensors"  # under this name, a key is given the file's tensors
_LAYERS, _WINDOW, _LOCAL_BASE = "num_hidden_layers", "sliding_window", "rope_local_base_freq"


def even_head_size(facts: Facts) -> int:
    """Return the size of heads that share the hidden size out among them."""
    return int(facts["hidden_size"] // facts["num_attention_heads"])


def _decode_head_size(size: int, facts: Facts) -> Config:
    usual = (size or even_head_size(facts)) == even_head_size(facts) and "head_dim" not in facts
    return {} if usual else {"head_dim": size or even_head_size(facts)}


def _decode_rotated_size(rotated: int, facts: Facts) -> Config:
    size = facts.get("head_dim") or even_head_size(facts)
    if "partial_rotary_factor" in facts and rotated <= size:
        return {"partial_rotary_factor": rotary_fraction(rotated or size, size)}
    if rotated not in (0, size):
        raise RefoldError(
            f"The GGUF rotates {rotated} of a head's {size} values, which this family cannot."
        )
    return {}


USUAL_KEYS: Keys = {
    "block_count": replace(
        int_key(_LAYERS, required=True),
        decode=lambda layers, _: {_LAYERS: count({_LAYERS: layers}, _LAYERS, limits.LAYERS)},
    ),
    "embedding_length": int_key("hidden_size", required=True),
    "feed_forward_length": int_key("intermediate_size", required=True),
    "attention.head_count": int_key("num_attention_heads", required=True),
    "attention.layer_norm_rms_epsilon": float_key("rms_norm_eps"),
    "attention.layer_norm_epsilon": float_key("layer_norm_eps"),
    "context_length": ConfigKey(
        "max_position_embeddings", int, encode=lambda f: f["max_position_embeddings"] or 2048
    ),
    "vocab_size": int_key("vocab_size"),
    "attention.head_count_kv": replace(
        int_key("num_key_value_heads", 0),
        decode=lambda groups, f: {"num_key_value_heads": groups or f["num_attention_heads"]},
    ),
    "attention.key_length": replace(int_key("head_dim", 0), decode=_decode_head_size),
    "attention.value_length": computed(lambda facts: facts["head_dim"]),
    "rope.dimension_count": ConfigKey(
        "rope_theta",
        int,
        0,
        encode=lambda facts: int(facts["head_dim"] * facts.get("partial_rotary_factor", 1)),
        decode=_decode_rotated_size,
    ),
    "rope.freq_base": float_key("rope_theta", 10000.0),
    "attention.causal": ConfigKey(
        CAUSAL,
        bool,
        encode=lambda facts: False if facts.get(CAUSAL) is False else ABSENT,
        decode=lambda causal, _: {} if causal else {CAUSAL: False},
    ),
}
WINDOW = ConfigKey(
    _WINDOW,
    int,
    0,
    encode=lambda f: f[_WINDOW] or 0,
    decode=lambda size, _: {_WINDOW: size or None},
)


def _decode_used_window(size: int, facts: Facts) -> Config:
    return {_WINDOW: size} if size else {"layer_types": [FULL] * facts[_LAYERS]}


# For an architecture that has sliding layers only with this key. It follows that of their pattern.
WINDOW_IF_USED = replace(
    WINDOW,
    encode=lambda facts: facts[_WINDOW] if SLIDING in facts["layer_types"] else ABSENT,
    decode=_decode_used_window,
)
# The rotary base of the sliding layers, which is that of the others without this key.
SLIDING_BASE = replace(
    float_key(_LOCAL_BASE, 0.0), decode=lambda base, f: {_LOCAL_BASE: base or f["rope_theta"]}
)


def windows(period: int, size: int | None = None) -> Keys:
    """Return the keys for a window in all but each `period`-th layer.

    Both values are llama.cpp's defaults.
    """

    def window(stored: int, facts: Facts) -> Config:
        if stored or size:
            return {_WINDOW: stored or size}
        return {_WINDOW: facts[_WINDOW], "layer_types": [FULL] * facts[_LAYERS]}

    def stored_period(facts: Facts) -> Any:
        kinds = facts["layer_types"]
        usual = kinds == full_every(period, {_LAYERS: len(kinds)})
        own = [*kinds, FULL].index(FULL) + 1
        aborts = own == 1 and (size or SLIDING in kinds)  # on a window that no layer has
        return ABSENT if usual or aborts else own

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
    """Return the key for how many pairs follow time, height and width, and a fourth number."""
    order = {"rope_scaling.mrope_interleaved": True} if interleaved else {}
    return ConfigKey(
        "rope_scaling.mrope_section",
        list,
        encode=lambda facts: [*facts["rope_scaling"]["mrope_section"], 0][:4],
        decode=lambda sections, _: {"rope_scaling.mrope_section": sections[:3], **order},
    )


# The few architectures that read these. The others use YaRN's defaults.
YARN_BETAS: Keys = {"rope.scaling.yarn_beta_fast": only_read(written(0))}
DENSE_MODULES: Keys = {"dense_2_feat_in": only_read(written(0))}  # it loads sentence-transformers'


def pre_tokenizer(name: str) -> ConfigKey:
    """Return the key for the name that an architecture prefers, of several for one definition."""
    return replace(only_read(written(name)), default=name)


def shown_by_tensors(formula: Callable[[Tensors], Facts]) -> ConfigKey:
    """Return the key for facts that only the file's tensors show."""
    return ConfigKey(encode=lambda _: ABSENT, decode=lambda tensors, _: dict(formula(tensors)))


# How `--layers` changes the keys that no config has under the same name.
LAYER_KEYS: dict[str, layer_keys.LayerKey] = {
    "leading_dense_block_count": layer_keys.leading,
    "attention.sliding_window_pattern": layer_keys.period,
    "attention.shared_kv_layers": layer_keys.entangling,
    "embedding_length_per_layer_input": layer_keys.entangling,
}
