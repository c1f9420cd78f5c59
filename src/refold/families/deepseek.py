"""DeepSeek-V3: latent attention, leading dense layers, shared experts and a prediction layer."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import JOINED_EXPERTS, InGguf, Limit
from refold.families.common.gguf_keys import EXPERTS, ROUTING, SIGMOID, Keys
from refold.mapping.config_map import ConfigKey, computed, whole, written, zero_is
from refold.mapping.table import join
from refold.model.config import ABSENT, lookup, rope_type
from refold.model.family import Family
from refold.model.part import When, first
from refold.model.parts.attention import latent_attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import experts, mlp, shared_expert
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

_NOPE, _ROPE, _MSCALE = "qk_nope_head_dim", "qk_rope_head_dim", "rope_scaling.mscale_all_dim"
SHARED = When(
    "n_shared_experts", shared_expert(lambda f: f["moe_intermediate_size"] * f["n_shared_experts"])
)
MIXTURE = (experts(selection_bias=True, scoring_func="sigmoid"), SHARED)

# llama.cpp runs latent attention as one key/value head. Older files state the true sizes there.
LATENT_KEYS: Keys = {
    "attention.head_count_kv": written(1),
    "attention.key_length": written(lambda f: f["kv_lora_rank"] + f[_ROPE]),
    "attention.value_length": written(lambda f: f["kv_lora_rank"]),
    "rope.dimension_count": whole(_ROPE, required=True),
    "attention.q_lora_rank": replace(
        zero_is(None, whole("q_lora_rank")), encode=lambda f: f["q_lora_rank"] or 0
    ),
    "attention.kv_lora_rank": whole("kv_lora_rank", required=True),
    "attention.key_length_mla": replace(
        whole(_NOPE, required=True),
        older=("attention.key_length",),
        encode=lambda f: f[_NOPE] + f[_ROPE],
        decode=lambda size, f: {_NOPE: size - f[_ROPE]},
    ),
    "attention.value_length_mla": ConfigKey("v_head_dim", int, older=("attention.value_length",)),
    "rope.scaling.yarn_log_multiplier": ConfigKey(
        _MSCALE,
        float,
        encode=lambda f: 0.1 * (lookup(f, _MSCALE) or 0) or ABSENT,
        decode=lambda x, _: dict.fromkeys((_MSCALE, "rope_scaling.mscale"), round(10 * x, 6)),
    ),
}
_LIMITS = (
    Limit(
        lambda f: f["q_lora_rank"] and f["num_hidden_layers"] in (26, 27),
        "takes a model of 26 or 27 layers to have no low-rank query, and this one has",
    ),
    Limit(
        lambda f: rope_type(f["rope_scaling"]) == "yarn" and not lookup(f, _MSCALE),
        "scales attention otherwise than transformers does under YaRN without mscale_all_dim",
        refuses=False,
    ),
)
GGUF = InGguf(
    "deepseek2",
    keys={**LATENT_KEYS, **EXPERTS, **ROUTING, "expert_gating_func": computed(SIGMOID)},
    implied={"num_key_value_heads": lambda f: f["num_attention_heads"], "rope_interleave": True}
    | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},  # for its remote code, and vLLM
    older=({"blk.{layer}.attn_kv_b": join("k_up v_up", per="head")}, JOINED_EXPERTS),
    biases="",
    limits=_LIMITS,
    claims=lambda keys: keys.get("expert_gating_func") == SIGMOID,
)
_ATTENTION = (ATTN_NORM, latent_attention(), MLP_NORM)

DEEPSEEK_V3 = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    decoder(
        (_ATTENTION, When(first("first_k_dense_replace"), mlp(), MIXTURE)),
        prediction=("num_nextn_predict_layers", (_ATTENTION, MIXTURE)),
    ),
    defaults(vocab=129280, hidden=7168, ff=18432, layers=61, heads=128, kv_heads=128, context=4096)
    | defaults(
        {}, expert_ff=2048, experts=256, top_k=8, n_shared_experts=1, n_group=8, topk_group=4
    )
    | {"routed_scaling_factor": 2.5, "norm_topk_prob": True, "first_k_dense_replace": 3}
    | {"kv_lora_rank": 512, "q_lora_rank": 1536, _ROPE: 64, _NOPE: 128, "v_head_dim": 128}
    | {"rope_interleave": True, "num_nextn_predict_layers": 1},
    (GGUF,),
    biases={"q_down kv_down k_rope o": "attention_bias"},
    renamed={"n_routed_experts": "num_local_experts"},
)

FAMILIES = [DEEPSEEK_V3]
