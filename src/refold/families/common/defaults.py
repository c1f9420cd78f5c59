"""The defaults of transformers' config classes, most of which began as copies of Llama's."""

from collections.abc import Mapping
from typing import Any

from refold.model.config import Config

LLAMA_DEFAULTS: Mapping[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "tie_word_embeddings": False,
}
GPT2_KEYS: Mapping[str, str] = {  # which other classes took over, each with the fact that it states
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "layer_norm_epsilon": "layer_norm_eps",
}
_SHORT_NAMES = {
    "vocab": "vocab_size",
    "hidden": "hidden_size",
    "ff": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "context": "max_position_embeddings",
    "tied": "tie_word_embeddings",
    "experts": "num_local_experts",
    "top_k": "num_experts_per_tok",
    "expert_ff": "moe_intermediate_size",
}


def defaults(
    parent: Mapping[str, Any] = LLAMA_DEFAULTS, /, *, without: str = "", **changes: Any
) -> Config:
    """Return a parent's defaults with changes, which may use the short names of the usual facts."""
    kept = {key: value for key, value in parent.items() if key not in without.split()}
    return kept | {_SHORT_NAMES.get(key, key): value for key, value in changes.items()}
