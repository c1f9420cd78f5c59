"""DBRX: LayerNorms with no bias, a clamp on q, k and v, and all experts in one tall matrix."""

from dataclasses import replace

from refold.spellings import (
    Config,
    Family,
    Rows,
    Spelling,
    computed,
    float_key,
    gguf,
    join,
    parts,
    stored,
    wrong_if,
    zero_is,
)

_ALL_BUT_EXPERTS = Rows(
    {
        "transformer.wte": "embed",
        "transformer.blocks.{layer}.norm_attn_norm.norm_1": "attn_norm",
        "transformer.blocks.{layer}.norm_attn_norm.attn.Wqkv": join("q k v"),
        "transformer.blocks.{layer}.norm_attn_norm.attn.out_proj": "o",
        "transformer.blocks.{layer}.norm_attn_norm.norm_2": "mlp_norm",
        "transformer.blocks.{layer}.ffn.router.layer": "router",
        "transformer.norm_f": "final_norm",
        "lm_head": "head",
    }
)
_TALL = "expert expert_ff | hidden"  # so each expert's down projection is transposed


def _derive_facts(facts: Config) -> Config:
    """Return the rotary facts.

    The release has its rotary base in a section. transformers 5 rotates by an outer key.
    """
    base = facts["rope_theta"] or facts["attn_rope_theta"] or 10000.0
    bases = {"rope_theta": base, "attn_rope_theta": facts["attn_rope_theta"] or base}
    return bases | {"layer_norm_eps": 1e-05, "head_dim": None}


def _with_both_bases(config: Config, facts: Config) -> Config:
    section = config.get("attn_config", {}) | {"rope_theta": facts["attn_rope_theta"]}
    return config | {"rope_theta": facts["rope_theta"], "attn_config": section}


_ONE_BASE = {
    "rope_theta": wrong_if(
        lambda facts: facts["rope_theta"] != facts["attn_rope_theta"],
        "has one rotary base, and this config has two: rope_theta, which transformers 5 obeys, and "
        "attn_config.rope_theta, with which DBRX was trained. Set both to the right one with --set",
    )
}

DBRX = Family(
    name="dbrx",
    architecture="DbrxForCausalLM",
    releases=("DBRX",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        (parts.attention(), parts.Part(restated=("attn_rope_theta",))),
        parts.MLP_NORM,
        parts.experts(),
        norms=parts.LAYER_NORMS,
    ),
    defaults={
        "vocab_size": 32000,
        "hidden_size": 2048,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 1,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rope_theta": None,
        "attn_rope_theta": None,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "clip_qkv": None,
        "num_local_experts": 4,
        "num_experts_per_tok": 1,
        "moe_normalize_expert_weights": 1.0,
    },
    renamed={
        "d_model": "hidden_size",
        "n_heads": "num_attention_heads",
        "n_layers": "num_hidden_layers",
        "max_seq_len": "max_position_embeddings",
        "attn_config.rope_theta": "attn_rope_theta",
        "attn_config.kv_n_heads": "num_key_value_heads",
        "attn_config.clip_qkv": "clip_qkv",
        "ffn_config.ffn_hidden_size": "intermediate_size",
        "ffn_config.ffn_act_fn.name": "hidden_act",
        "ffn_config.moe_num_experts": "num_local_experts",
        "ffn_config.moe_top_k": "num_experts_per_tok",
        "ffn_config.moe_normalize_expert_weights": "moe_normalize_expert_weights",
    },
    derive=_derive_facts,
    hf=Spelling(
        engine="models/dbrx",
        rows=_ALL_BUT_EXPERTS
        | {
            "transformer.blocks.{layer}.ffn.experts.mlp.w1{|}": stored("expert_gate", _TALL),
            "transformer.blocks.{layer}.ffn.experts.mlp.v1{|}": stored("expert_up", _TALL),
            "transformer.blocks.{layer}.ffn.experts.mlp.w2{|}": stored("expert_down", _TALL),
        },
        respell=_with_both_bases,
    ),
    gguf=Spelling(
        engine="src/models/dbrx.cpp",
        rows=gguf.DECODER
        | gguf.FUSED_QKV
        | gguf.EXPERTS
        | {"blk.{layer}.attn_output_norm": "mlp_norm"},
        keys={
            **gguf.EXPERT_COUNTS,
            "attention.layer_norm_epsilon": computed(1e-05, float),
            "attention.clamp_kqv": replace(
                zero_is(None, float_key("clip_qkv")), encode=lambda facts: facts["clip_qkv"] or 0
            ),
            "tokenizer.ggml.pre": gguf.pre_tokenizer("dbrx"),
        },
        assumes=_ONE_BASE,
        head="stored",
    ),
    mlx=Spelling(
        engine="models/dbrx.py",
        rows=_ALL_BUT_EXPERTS
        | {
            "transformer.blocks.{layer}.ffn.experts.{expert}.w1": "expert_gate",
            "transformer.blocks.{layer}.ffn.experts.{expert}.v1": "expert_up",
            "transformer.blocks.{layer}.ffn.experts.{expert}.w2": "expert_down",
        },
        assumes={
            **_ONE_BASE,
            "moe_normalize_expert_weights": 1.0,
            "clip_qkv": wrong_if(
                lambda facts: not facts["clip_qkv"], "needs a clip_qkv, and this model has none"
            ),
        },
        head="stored",
    ),
)

FAMILIES = [DBRX]
