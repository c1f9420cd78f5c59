"""Latent attention and its indexer, in each layout."""

import math
from dataclasses import replace

from refold.model.assumptions import Assumptions, wrong_if
from refold.model.config import ABSENT, Config, Facts, lookup, rope_type
from refold.model.keys import ConfigKey, Keys, int_key, written, zero_is
from refold.model.rows import join, shaped, shared, stored
from refold.spellings import mlc
from refold.spellings.assumptions import SMALL_EPS

NOPE, ROPE, MSCALE = "qk_nope_head_dim", "qk_rope_head_dim", "rope_scaling.mscale_all_dim"

HF_ROWS = shared(
    {
        "model.layers.{layer}.self_attn.q_a_proj": "q_down",
        "model.layers.{layer}.self_attn.q_a_layernorm": "q_down_norm",
        "model.layers.{layer}.self_attn.q_b_proj": "q_up",
        "model.layers.{layer}.self_attn.kv_a_proj_with_mqa": join("kv_down k_rope"),
        "model.layers.{layer}.self_attn.kv_a_layernorm": "kv_down_norm",
        "model.layers.{layer}.self_attn.kv_b_proj": join("k_up v_up", per="head"),
    }
)
GGUF_ROWS = shared(
    {
        "blk.{layer}.attn_q_a": "q_down",
        "blk.{layer}.attn_q_a_norm": "q_down_norm",
        "blk.{layer}.attn_q_b": "q_up",
        "blk.{layer}.attn_kv_a_mqa": join("kv_down k_rope"),
        "blk.{layer}.attn_kv_a_norm": "kv_down_norm",
        "blk.{layer}.attn_k_b": stored("k_up", "head | kv_rank | nope"),
        "blk.{layer}.attn_v_b": stored("v_up", "head | dim | kv_rank"),
    }
)
GGUF_JOINED_KV = shared({"blk.{layer}.attn_kv_b": join("k_up v_up", per="head")})
MLX_SPLIT_KV = shared(
    {
        "model.layers.{layer}.self_attn.embed_q": stored("k_up", "head | kv_rank | nope"),
        "model.layers.{layer}.self_attn.unembed_out": shaped("v_up", "head | dim | kv_rank"),
    }
)
MEGATRON_ROWS = shared(
    {
        "decoder.layers.{layer}.self_attention.linear_q_proj": "q",
        "decoder.layers.{layer}.self_attention.linear_q_down_proj": "q_down",
        "decoder.layers.{layer}.self_attention.q_layernorm": "q_down_norm",
        "decoder.layers.{layer}.self_attention.linear_q_up_proj": "q_up",
        "decoder.layers.{layer}.self_attention.linear_kv_down_proj": join("kv_down k_rope"),
        "decoder.layers.{layer}.self_attention.kv_layernorm": "kv_down_norm",
        "decoder.layers.{layer}.self_attention.linear_kv_up_proj": join("k_up v_up", per="head"),
    }
)
# MLC reads a prompt with `kv_b_proj`, and generates with these copies, which it never quantizes.
MLC_ROWS = shared(
    {
        **HF_ROWS,
        "model.layers.{layer}.self_attn.q_proj": "q",
        "model.layers.{layer}.self_attn.w_uk{|}": stored("k_up", "head | kv_rank | nope"),
        "model.layers.{layer}.self_attn.w_uv{|}": shaped("v_up", "head | dim | kv_rank"),
        "model.layers.{layer}.mlp.shared_experts.gate_up_proj": join("shared_gate shared_up"),
        "model.layers.{layer}.mlp.shared_experts.down_proj": "shared_down",
        "model.layers.{layer}.mlp.e_score_correction_bias{|}": "selection_bias",
    }
)
HF_INDEXER = shared(
    {
        "model.layers.{layer}.self_attn.indexer.wq_b": "index_q",
        "model.layers.{layer}.self_attn.indexer.wk": "index_k",
        "model.layers.{layer}.self_attn.indexer.k_norm": "index_k_norm",
        "model.layers.{layer}.self_attn.indexer.weights_proj": "index_weights",
    }
)
GGUF_INDEXER = shared(
    {
        "blk.{layer}.indexer.attn_q_b": "index_q",
        "blk.{layer}.indexer.attn_k": "index_k",
        "blk.{layer}.indexer.k_norm": "index_k_norm",
        "blk.{layer}.indexer.proj": "index_weights",
    }
)

# transformers does without these. The releases' own code, vLLM and mlx-lm read them.
SIGMOID_ROUTER_KEYS: Keys = {"scoring_func": written("sigmoid"), "topk_method": written("noaux_tc")}
# llama.cpp runs latent attention as one key/value head. Older files state the true sizes there.
GGUF_KEYS: Keys = {
    "attention.head_count_kv": written(1),
    "attention.key_length": written(lambda f: f["kv_lora_rank"] + f[ROPE]),
    "attention.value_length": written(lambda f: f["kv_lora_rank"]),
    "rope.dimension_count": int_key(ROPE, required=True),
    "attention.q_lora_rank": replace(
        zero_is(None, int_key("q_lora_rank")), encode=lambda f: f["q_lora_rank"] or 0
    ),
    "attention.kv_lora_rank": int_key("kv_lora_rank", required=True),
    "attention.key_length_mla": replace(
        int_key(NOPE, required=True),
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
GGUF_INDEXER_KEYS: Keys = {
    "attention.indexer.head_count": int_key("index_n_heads", required=True),
    "attention.indexer.key_length": int_key("index_head_dim", required=True),
    "attention.indexer.top_k": int_key("index_topk", required=True),
}


def _yarn(facts: Config) -> Config:
    return facts["rope_scaling"] if rope_type(facts["rope_scaling"]) == "yarn" else {}


def _encode_mlc_scaling(facts: Facts) -> Config:
    """Return a `rope_scaling` that MLC compiles: it needs a factor, and fails on YaRN's type."""
    yarn = {key: value for key, value in _yarn(dict(facts)).items() if key != "rope_type"}
    return yarn | {"type": "yarn"} if yarn else {"factor": 1.0}


def _undo_yarn_gain(facts: Config) -> dict[str, float]:
    """Return the factor for the queries that cancels llama.cpp's second use of YaRN's."""
    yarn = _yarn(facts)
    gain = yarn.get("attention_factor") or 1 + 0.1 * math.log(max(yarn["factor"], 1))
    return dict.fromkeys(("q", "q_up"), gain**-2)


def _scales_without_yarn(facts: Config) -> bool:
    kind = rope_type(facts["rope_scaling"])
    return kind == "linear" or (kind not in ("yarn", "default") and bool(lookup(facts, MSCALE)))


def _has_lite_depth(facts: Config) -> bool:
    layers = facts["num_hidden_layers"]
    return layers in (26, 27) or (layers, facts["vocab_size"]) == (48, 128256)


ALL_HEADS: Assumptions = {"num_key_value_heads": lambda facts: facts["num_attention_heads"]}
PLAIN_SCALE: Assumptions = {
    "mscale_all_dim": wrong_if(
        lambda facts: lookup(facts, MSCALE), "does not scale attention by mscale_all_dim"
    )
}
# llama.cpp, src/models/deepseek2.cpp, and src/llama-context.cpp for YaRN.
GGUF_ASSUMES: Assumptions = {
    **SMALL_EPS,
    "rope_type": wrong_if(_scales_without_yarn, "scales attention as if any scaling were YaRN"),
    "mscale_all_dim": wrong_if(
        lambda facts: _yarn(facts) and not lookup(facts, MSCALE),
        "scales all of attention by YaRN's factor, and transformers only what rotates",
        scales=_undo_yarn_gain,
    ),
    "attention_factor": wrong_if(
        lambda facts: _yarn(facts).get("attention_factor") and lookup(facts, MSCALE),
        "cannot take YaRN's attention_factor together with mscale_all_dim",
    ),
}
GGUF_WHOLE_QUERY_BY_DEPTH: Assumptions = {
    "q_lora_rank": wrong_if(
        lambda facts: facts["q_lora_rank"] and _has_lite_depth(facts),
        "takes a model of this depth to have no low-rank query, and this one has",
    )
}
# Every architecture of this kind but deepseek2.
GGUF_UNIT_MSCALE: Assumptions = {
    "mscale": wrong_if(
        lambda facts: _yarn(facts) and lookup(facts, MSCALE) not in (None, 0, 1),
        "scales attention otherwise than transformers does unless mscale_all_dim is 1",
    )
}

# MLC, model/deepseek_v2/deepseek_v2_model.py.
MLC_KEYS: Keys = {
    **mlc.fields(
        "rms_norm_eps rope_theta kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim "
        "moe_intermediate_size n_shared_experts num_experts_per_tok norm_topk_prob n_group "
        "topk_group routed_scaling_factor first_k_dense_replace"
    ),
    "head_dim": None,
    "num_key_value_heads": written(lambda facts: facts["num_attention_heads"]),
    "q_lora_rank": ConfigKey("q_lora_rank", default=None),
    "n_routed_experts": "num_local_experts",
    "attention_bias": mlc.ATTENTION_BIAS,
    "rope_scaling": ConfigKey(
        "rope_scaling",
        encode=_encode_mlc_scaling,
        decode=lambda scaling, _: {"rope_scaling": scaling if "type" in scaling else None},
    ),
    "moe_layer_freq": written(1),
    "dtype": written("float32"),
    mlc.PREFILL_CHUNK: written(2048),
}
MLC_ASSUMES: Assumptions = {
    **ALL_HEADS,
    "rope_scaling": wrong_if(
        _yarn, "scales attention as YaRN does, but leaves the rotary frequencies unscaled"
    ),
    "n_shared_experts": wrong_if(
        lambda facts: not facts["n_shared_experts"], "needs a shared expert"
    ),
}
