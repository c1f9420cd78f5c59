"""Latent attention and its indexer, as families with either spell them."""

from dataclasses import replace

from refold.families.common.gguf import BLOCK, JOINED_EXPERTS, InGguf, Limit
from refold.families.common.gguf_keys import Keys
from refold.families.common.hf import ATTENTION
from refold.families.common.mixtures import ROUTING_LIMITS, SIGMOID_ROUTING
from refold.model.config import ABSENT, Config, lookup, rope_type
from refold.model.family import Switches
from refold.model.mapping.config_map import ConfigKey, Facts, whole, written, zero_is
from refold.model.mapping.table import Table, join, under
from refold.model.parts.attention import latent_attention
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

NOPE, ROPE, MSCALE = "qk_nope_head_dim", "qk_rope_head_dim", "rope_scaling.mscale_all_dim"
LATENT_BLOCK = (ATTN_NORM, latent_attention(), MLP_NORM)
LATENT_BIASES: Switches = {"q_down kv_down k_rope o": "attention_bias"}
JOINED_KV: Table = {"blk.{layer}.attn_kv_b": join("k_up v_up", per="head")}


def latent_sizes(*, q: int, kv: int = 512, nope: int = 128, rope: int = 64, v: int = 128) -> Config:
    """Return the defaults of the two ranks, and of the parts of a head."""
    return {"q_lora_rank": q, "kv_lora_rank": kv, NOPE: nope, ROPE: rope, "v_head_dim": v}


# llama.cpp runs latent attention as one key/value head. Older files state the true sizes there.
LATENT_KEYS: Keys = {
    "attention.head_count_kv": written(1),
    "attention.key_length": written(lambda f: f["kv_lora_rank"] + f[ROPE]),
    "attention.value_length": written(lambda f: f["kv_lora_rank"]),
    "rope.dimension_count": whole(ROPE, required=True),
    "attention.q_lora_rank": replace(
        zero_is(None, whole("q_lora_rank")), encode=lambda f: f["q_lora_rank"] or 0
    ),
    "attention.kv_lora_rank": whole("kv_lora_rank", required=True),
    "attention.key_length_mla": replace(
        whole(NOPE, required=True),
        older=("attention.key_length",),
        encode=lambda f: f[NOPE] + f[ROPE],
        decode=lambda size, f: {NOPE: size - f[ROPE]},
    ),
    "attention.value_length_mla": ConfigKey("v_head_dim", int, older=("attention.value_length",)),
    "rope.scaling.yarn_log_multiplier": ConfigKey(
        MSCALE,
        float,
        encode=lambda f: 0.1 * (lookup(f, MSCALE) or 0) or ABSENT,
        decode=lambda x, _: dict.fromkeys((MSCALE, "rope_scaling.mscale"), round(10 * x, 6)),
    ),
}
ALL_HEADS: Facts = {"num_key_value_heads": lambda facts: facts["num_attention_heads"]}
LATENT_LIMITS = (
    Limit(
        lambda f: (
            f["q_lora_rank"]
            and (
                f["num_hidden_layers"] in (26, 27)
                or (f["num_hidden_layers"], f["vocab_size"]) == (48, 128256)
            )
        ),
        "takes a model of this depth to have no low-rank query, and this one has",
    ),
    Limit(
        lambda f: rope_type(f["rope_scaling"]) == "yarn" and not lookup(f, MSCALE),
        "scales attention otherwise than transformers does under YaRN without mscale_all_dim",
        refuses=False,
    ),
)
# Every architecture of this kind but deepseek2 has this one too.
UNIT_MSCALE = Limit(
    lambda f: rope_type(f["rope_scaling"]) == "yarn" and lookup(f, MSCALE) not in (None, 0, 1),
    "scales attention otherwise than transformers does unless mscale_all_dim is 1",
    refuses=False,
)
# The spelling of DeepSeek-V3, from which those of its kin differ a little.
LATENT_MIXTURE = InGguf(
    "deepseek2",
    keys={**LATENT_KEYS, **SIGMOID_ROUTING},
    implied={**ALL_HEADS, "rope_interleave": True}
    | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},  # for remote code, and vLLM
    older=(JOINED_KV, JOINED_EXPERTS),
    biases="",
    limits=(*LATENT_LIMITS, *ROUTING_LIMITS),
)

HF_INDEXER: Table = under(
    f"{ATTENTION}indexer.",
    {"wq_b": "index_q", "wk": "index_k", "k_norm": "index_k_norm", "weights_proj": "index_weights"},
)
GGUF_INDEXER: Table = under(
    f"{BLOCK}indexer.",
    {"attn_q_b": "index_q", "attn_k": "index_k", "k_norm": "index_k_norm", "proj": "index_weights"},
)
INDEXER_KEYS: Keys = {
    "attention.indexer.head_count": whole("index_n_heads", required=True),
    "attention.indexer.key_length": whole("index_head_dim", required=True),
    "attention.indexer.top_k": whole("index_topk", required=True),
}
