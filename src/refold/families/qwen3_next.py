"""Qwen3-Next: the gated delta net's projections are fused for each key head."""

from refold.spellings import (
    NEGATIVE_EXP,
    Family,
    Spelling,
    delta_net,
    gguf,
    hf,
    int_key,
    join,
    layer_keys,
    mapped,
    megatron,
    mlx,
    parts,
    shaped,
    written,
)

_HF_ROWS = (
    hf.DECODER
    | delta_net.HF_ROWS
    | hf.ROUTER
    | {
        "model.layers.{layer}.embed_tokens": "next_embed",
        "model.layers.{layer}.shared_head.head": "next_head",
        "model.layers.{layer}.linear_attn.in_proj_qkvz": join(
            "lin_q lin_k lin_v lin_gate", per="key_head"
        ),
        "model.layers.{layer}.linear_attn.in_proj_ba": join("lin_beta lin_alpha", per="key_head"),
        "model.layers.{layer}.mlp.shared_expert.gate_proj": "shared_gate",
        "model.layers.{layer}.mlp.shared_expert.up_proj": "shared_up",
        "model.layers.{layer}.mlp.shared_expert.down_proj": "shared_down",
        "model.layers.{layer}.mlp.shared_expert_gate": "shared_router",
    }
)

QWEN3_NEXT = Family(
    name="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    releases=("Qwen3-Next",),
    tower=delta_net.tower(
        parts.dense_between(
            (
                parts.experts(),
                (parts.shared_expert("shared_expert_intermediate_size"), parts.SHARED_WEIGHT),
            )
        )
    ),
    defaults={
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_attention_heads": 16,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "layer_types": None,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_value_head_dim": 128,
        "linear_num_value_heads": 32,
        "mtp_num_hidden_layers": 1,
        "num_local_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
        "shared_expert_intermediate_size": 512,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    biases={"q q_gate k v o": "attention_bias"},
    renamed={"num_local_experts": "num_local_experts", "num_experts": "num_local_experts"},
    derive=delta_net.list_layer_types,
    layer_keys={
        "mlp_only_layers": layer_keys.numbers,
        "decoder_sparse_step": layer_keys.period,
        "full_attention_interval": layer_keys.period_unless("layer_types"),
    },
    hf=Spelling(
        engine="models/qwen3_next",
        rows=_HF_ROWS,
        forms=hf.EXPERT_FORMS,
        mtp_prefix="mtp.layers.{mtp}.",
    ),
    gguf=Spelling(
        name="qwen3next",
        engine="src/models/qwen3next.cpp",
        rows=gguf.DECODER
        | gguf.EXPERTS
        | gguf.MTP
        | delta_net.GGUF_ROWS
        | {
            "blk.{layer}.attn_qkv": join("lin_q lin_k lin_v"),
            "blk.{layer}.attn_gate": "lin_gate",
            "blk.{layer}.ssm_conv1d": join("conv_q conv_k conv_v"),
            "blk.{layer}.ssm_dt.bias{|}": "dt_bias",
            "blk.{layer}.ssm_a{|}": mapped("a_log", NEGATIVE_EXP),
            "blk.{layer}.ssm_out": "lin_o",
            "blk.{layer}.ssm_ba": join("lin_beta lin_alpha", per="key_head"),
            "blk.{layer}.ffn_gate_inp_shexp": shaped("shared_router", "hidden"),
        },
        older=(
            {"blk.{layer}.ssm_in": join("lin_q lin_k lin_v lin_gate", per="key_head")},
            {"blk.{layer}.ffn_gate_inp_shexp": "shared_router"},
            gguf.FUSED_EXPERTS,
        ),
        mtp_if_asked=gguf.NO_MTP_IN_9222,
        keys={
            **delta_net.GGUF_KEYS,
            **gguf.EXPERT_SIZES,
            "expert_shared_feed_forward_length": int_key("shared_expert_intermediate_size"),
        },
        assumes=delta_net.GGUF_ASSUMES,
    ),
    mlx=Spelling(
        engine="models/qwen3_next.py",
        rows=_HF_ROWS | mlx.SHIFTED_NORMS | mlx.EXPERTS | delta_net.MLX_ROWS,
        types={"router": mlx.EIGHT_BITS, "shared_router": mlx.EIGHT_BITS},
        keys={
            "full_attention_interval": written(mlx.count_period),
            "intermediate_size": written(lambda f: f.get("intermediate_size", 1)),
        },
        assumes=mlx.periodic_layers(parts.LINEAR),
        rope_scalings=mlx.ANY_SCALING,
    ),
    megatron=Spelling(
        engine="core/models/gpt/gpt_model.py",
        rows=megatron.DECODER | delta_net.MEGATRON_ROWS | megatron.EXPERTS | megatron.MTP,
        forms={
            "slime": {
                "decoder.layers.{layer}.self_attention.linear_attn.conv1d": shaped(
                    join("conv_q conv_k conv_v"), "... | 1 | kernel"
                ),
                "decoder.layers.{layer}.self_attention.linear_attn.dt_bias{|}": "dt_bias",
                "decoder.layers.{layer}.self_attention.linear_attn.A_log{|}": "a_log",
                "decoder.layers.{layer}.self_attention.linear_attn.norm": "lin_norm",
                "decoder.layers.{layer}.self_attention.linear_attn.out_proj": "lin_o",
                "decoder.layers.{layer}.self_attention.linear_attn.in_proj_qkvz": join(
                    "lin_q lin_k lin_v lin_gate", per="key_head"
                ),
                "decoder.layers.{layer}.self_attention.linear_attn.in_proj_ba": join(
                    "lin_beta lin_alpha", per="key_head"
                ),
            }
        },
    ),
)

FAMILIES = [QWEN3_NEXT]
