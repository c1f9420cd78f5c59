"""GLM-5-Next's language model: delta attention, indexed latent attention and hyper-connections."""

from dataclasses import replace

from refold.families.glm_moe_dsa import KINDS_KEY, derive_facts
from refold.spellings import (
    NEGATIVE_EXP,
    Config,
    ConfigKey,
    Family,
    Spelling,
    bool_key,
    computed,
    gguf,
    hf,
    int_key,
    kda,
    latent,
    layer_keys,
    lookup,
    mapped,
    parts,
    sinkhorn,
    wrong_if,
)


def _without_rotary_section(part: parts.Part) -> parts.Part:
    """Return a part of latent attention without the section of a head that would rotate."""
    held = {name: pattern for name, pattern in part.roles.items() if name != "k_rope"}
    axes = {axis: size for axis, size in part.axes.items() if axis != "rope"}
    return replace(part, roles=held, axes=axes, derive=None)


_LATENT = tuple(
    _without_rotary_section(part)
    for part in parts.every(parts.latent_attention(()))
    if "q" not in part.roles
)
# The indexer scores pools of tokens, each a weighted mean of its keys.
_POOLS = parts.Part(
    parts.roles(
        parts.Trait.FLOAT32, pool_gate="index_dim | hidden", pool_positions="place | index_dim"
    ),
    {"hidden": "hidden_size", "index_dim": "index_head_dim", "place": "index_kpool"},
    ("index_kpool_always_select_tail",),
)
_MIXER: parts.Parts = parts.When(
    parts.recurs,
    parts.KIMI_DELTA,
    (
        _LATENT,
        parts.When(
            parts.of_kind("full", "indexer_types"), (parts.indexer(interleaved=False), _POOLS)
        ),
    ),
)


def _derive_facts(facts: Config) -> Config:
    section = facts.get("linear_attn_config")
    is_safe = section is not None and section.get("safe_gate", True)
    bound = lookup(facts, "linear_attn_config.gate_lower_bound", facts["linear_lower_bound"])
    return derive_facts(facts) | {
        "layer_types": parts.full_every(4, facts, parts.LINEAR),
        "linear_lower_bound": -5.0 if bound is None and is_safe else bound,
    }


GLM5_NEXT = Family(
    name="glm5_next_text",
    architecture="Glm5NextTextModel",
    releases=("GLM-5-Next",),
    tower=parts.decoder(
        (
            (parts.sinkhorn_connection("hc_attn"), parts.sinkhorn_connection("hc_mlp")),
            parts.ATTN_NORM,
            _MIXER,
            parts.MLP_NORM,
            parts.dense_where_listed(parts.SIGMOID_MIXTURE),
        ),
        mtp=(
            "num_nextn_predict_layers",
            (
                parts.ATTN_NORM,
                _LATENT,
                (parts.indexer(interleaved=False), _POOLS),
                parts.MLP_NORM,
                parts.SIGMOID_MIXTURE,
            ),
        ),
    ),
    defaults={
        "vocab_size": 154880,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 45,
        "num_attention_heads": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-05,
        "tie_word_embeddings": False,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 256,
        "qk_rope_head_dim": 0,
        "v_head_dim": 256,
        "num_key_value_heads": 64,
        "moe_intermediate_size": 2048,
        "num_local_experts": 288,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 3,
        "linear_num_heads": 64,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "linear_lower_bound": -5.0,
        "index_topk": 2048,
        "index_head_dim": 128,
        "index_n_heads": 32,
        "index_kpool": 16,
        "hc_mult": 4,
        "hc_eps": 1e-06,
        "hc_sinkhorn_iters": 20,
        "swiglu_limit": 10.0,
        "index_kpool_always_select_tail": True,
        "layer_types": None,
        "mlp_layer_types": None,
        "indexer_types": None,
        "num_nextn_predict_layers": 0,
    },
    biases={"q_down kv_down o": "attention_bias", "index_k_norm": True},
    renamed={
        "linear_attn_config.num_heads": "linear_num_heads",
        "linear_attn_config.head_dim": "linear_head_dim",
        "linear_attn_config.short_conv_kernel_size": "linear_conv_kernel_dim",
        "n_routed_experts": "num_local_experts",
    },
    derive=_derive_facts,
    layer_keys={
        "first_k_dense_replace": layer_keys.leading,
        "linear_attn_config.full_attn_layers": layer_keys.numbers_from_1,
        "linear_attn_config.kda_layers": layer_keys.numbers_from_1,
    },
    hf=Spelling(
        engine="models/glm5_next",
        rows=hf.DECODER
        | kda.HF_ROWS
        | hf.MTP
        | latent.HF_ROWS
        | latent.HF_INDEXER
        | hf.SHARED_EXPERTS
        | hf.ROUTER
        | {
            "model.layers.{layer}.self_attn.A_log{|}": "a_log",
            **sinkhorn.HF_ROWS,
            "model.layers.{layer}.self_attn.indexer.index_kpool_compress_gate{|}": "pool_gate",
            "model.layers.{layer}.self_attn.indexer.index_kpool_compress_ape{|}": "pool_positions",
            "model.layers.{layer}.self_attn.kv_a_proj_with_mqa.{weight|bias}": "kv_down",
        },
        forms=hf.EXPERT_FORMS,
        older=(
            kda.HF_IN_MEMORY
            | hf.FUSED_EXPERTS
            | {
                "model.layers.{layer}.self_attn.forget_gate.A_log{|}": "a_log",
                **sinkhorn.HF_IN_MEMORY,
            },
        ),
        state_dict="older",
        keys=kda.HF_KEYS,
        assumes=hf.ONLY_WRAPPED,
    ),
    gguf=Spelling(
        name="glm5-next",
        engine="src/models/glm5-next.cpp",
        rows=gguf.DECODER
        | gguf.EXPERTS
        | kda.GGUF_ROWS
        | gguf.MTP
        | latent.GGUF_ROWS
        | latent.GGUF_INDEXER
        | kda.GGUF_LEADING_AXIS
        | {
            "blk.{layer}.ssm_a{|}": mapped("a_log", NEGATIVE_EXP),
            **sinkhorn.GGUF_ROWS,
            "blk.{layer}.indexer_compressor_gate": "pool_gate",
            "blk.{layer}.indexer_compressor_ape": "pool_positions",
            "blk.{layer}.attn_kv_a_mqa.{weight|bias}": "kv_down",
        },
        # llama-quantize leaves out leading axes of length 1.
        older=(kda.GGUF_ROWS | {"blk.{layer}.ssm_a{|}": mapped("a_log", NEGATIVE_EXP)},),
        keys={
            **kda.GGUF_KEYS,
            "rope.dimension_count": int_key("qk_rope_head_dim", 0),
            **gguf.SIGMOID_ROUTING,
            **gguf.LISTED_DENSE,
            **latent.GGUF_INDEXER_KEYS,
            "kda.gate_lower_bound": ConfigKey("linear_lower_bound", default=None),
            "attention.indexer.types": replace(KINDS_KEY, default=None),
            "attention.indexer.kpool": int_key("index_kpool", required=True),
            "attention.indexer.kpool_select_tail": bool_key("index_kpool_always_select_tail", True),
            "attention.layer_norm_epsilon": computed(1e-06, float),
            **sinkhorn.CONNECTION_KEYS,
            **sinkhorn.clamp_keys(
                lambda facts: facts["num_hidden_layers"] + facts["num_nextn_predict_layers"]
            ),
        },
        assumes={
            **kda.GGUF_ASSUMES,
            **gguf.SOME_GROUPS,
            **gguf.A_SHARED_EXPERT,
            "hc_mult": wrong_if(
                lambda f: f["hc_mult"] != 4, "needs four residual streams, and these are not"
            ),
            "index_kpool": wrong_if(
                lambda f: f["index_kpool"] < 2, "needs pools of several tokens in its indexer"
            ),
        },
        head="stored",
    ),
)

FAMILIES = [GLM5_NEXT]
