"""DBRX: LayerNorms with no bias, a clamp on q, k and v, and all experts in one tall matrix."""

from dataclasses import replace

from refold.spellings import (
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

DBRX = Family(
    name="dbrx",
    architecture="DbrxForCausalLM",
    releases=("DBRX",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(),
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
        "rope_theta": 10000.0,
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
        # The release and every other engine have the base in the section, which therefore wins.
        # transformers 5 needs that key too, but rotates by the outer one.
        "rope_theta": "rope_theta",
        "attn_config.rope_theta": "rope_theta",
        "attn_config.kv_n_heads": "num_key_value_heads",
        "attn_config.clip_qkv": "clip_qkv",
        "ffn_config.ffn_hidden_size": "intermediate_size",
        "ffn_config.ffn_act_fn.name": "hidden_act",
        "ffn_config.moe_num_experts": "num_local_experts",
        "ffn_config.moe_top_k": "num_experts_per_tok",
        "ffn_config.moe_normalize_expert_weights": "moe_normalize_expert_weights",
    },
    derive=lambda _: {"layer_norm_eps": 1e-05, "head_dim": None},
    hf=Spelling(
        engine="models/dbrx",
        rows=_ALL_BUT_EXPERTS
        | {
            "transformer.blocks.{layer}.ffn.experts.mlp.w1{|}": stored("expert_gate", _TALL),
            "transformer.blocks.{layer}.ffn.experts.mlp.v1{|}": stored("expert_up", _TALL),
            "transformer.blocks.{layer}.ffn.experts.mlp.w2{|}": stored("expert_down", _TALL),
        },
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
            "moe_normalize_expert_weights": 1.0,
            "clip_qkv": wrong_if(
                lambda facts: not facts["clip_qkv"], "needs a clip_qkv, and this model has none"
            ),
        },
        head="stored",
    ),
)

FAMILIES = [DBRX]
