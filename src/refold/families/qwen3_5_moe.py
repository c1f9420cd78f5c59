"""Qwen3.5 with Qwen2-MoE's experts."""

from refold.families.qwen3_5 import derive_facts
from refold.spellings import (
    OUTSIDE,
    Family,
    Spelling,
    delta_net,
    gguf,
    hf,
    int_key,
    join,
    layer_keys,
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
        "model.layers.{layer}.mlp.shared_expert.gate_proj": "shared_gate",
        "model.layers.{layer}.mlp.shared_expert.up_proj": "shared_up",
        "model.layers.{layer}.mlp.shared_expert.down_proj": "shared_down",
        "model.layers.{layer}.mlp.shared_expert_gate": "shared_router",
    }
)

QWEN3_5_MOE = Family(
    name="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    releases=("Qwen3.5 MoE", "Qwen3.6 MoE"),
    tower=delta_net.tower(
        (
            parts.experts(norm_topk_prob=True),
            (parts.shared_expert("shared_expert_intermediate_size"), parts.SHARED_WEIGHT),
        )
    ),
    defaults={
        "vocab_size": 248320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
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
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    biases={"q q_gate k v o": "attention_bias"},
    renamed={"num_local_experts": "num_local_experts", "num_experts": "num_local_experts"},
    derive=derive_facts,
    layer_keys={"full_attention_interval": layer_keys.period_unless("layer_types")},
    hf=Spelling(
        engine="models/qwen3_5_moe",
        rows=_HF_ROWS,
        forms={"fused": hf.FUSED_EXPERTS, "split": hf.SPLIT_EXPERTS},
        older=(delta_net.HF_HALF_FUSED_EXPERTS,),
        mtp_prefix="mtp.layers.{mtp}.",
    ),
    gguf=Spelling(
        name="qwen35moe",
        engine="src/models/qwen35moe.cpp",
        rows=gguf.DECODER
        | delta_net.GGUF_ROWS
        | gguf.EXPERTS
        | gguf.MTP
        | gguf.MLP_NORM_AFTER_ATTENTION
        | {"blk.{layer}.ffn_gate_inp_shexp": shaped("shared_router", "hidden")},
        older=(
            delta_net.GGUF_JOINED,
            {"blk.{layer}.ffn_gate_inp_shexp": "shared_router"},
            gguf.FUSED_EXPERTS,
        ),
        mtp_stops="Ollama 0.24",
        keys={
            **delta_net.GGUF_KEYS,
            "rope.dimension_sections": gguf.rope_sections(interleaved=True),
            **gguf.EXPERT_SIZES,
            "expert_shared_feed_forward_length": int_key("shared_expert_intermediate_size"),
            "feed_forward_length": None,
        },
        assumes=delta_net.GGUF_ASSUMES,
    ),
    mlx=Spelling(
        name="qwen3_5_moe",
        engine="models/qwen3_5_moe.py",
        rows=_HF_ROWS | mlx.SHIFTED_NORMS | mlx.EXPERTS | delta_net.MLX_ROWS,
        prefixes=OUTSIDE,
        types={"router": mlx.EIGHT_BITS, "shared_router": mlx.EIGHT_BITS},
        keys={
            "full_attention_interval": written(mlx.count_period),
            "rope_parameters": written(mlx.rope_parameters),
        },
        assumes=mlx.periodic_layers(parts.LINEAR),
        rope_scalings=mlx.ANY_SCALING,
    ),
    megatron=Spelling(
        engine="core/models/gpt/gpt_model.py",
        rows=megatron.DECODER | delta_net.MEGATRON_ROWS | megatron.EXPERTS | megatron.MTP,
        forms={
            "slime": {
                "decoder.layers.{layer}.self_attention.linear_attn.in_proj_qkv": join(
                    "lin_q lin_k lin_v"
                ),
                "decoder.layers.{layer}.self_attention.linear_attn.in_proj_z": "lin_gate",
                "decoder.layers.{layer}.self_attention.linear_attn.in_proj_b": "lin_beta",
                "decoder.layers.{layer}.self_attention.linear_attn.in_proj_a": "lin_alpha",
                "decoder.layers.{layer}.self_attention.linear_attn.conv1d": shaped(
                    join("conv_q conv_k conv_v"), "... | 1 | kernel"
                ),
                "decoder.layers.{layer}.self_attention.linear_attn.dt_bias{|}": "dt_bias",
                "decoder.layers.{layer}.self_attention.linear_attn.A_log{|}": "a_log",
                "decoder.layers.{layer}.self_attention.linear_attn.norm": "lin_norm",
                "decoder.layers.{layer}.self_attention.linear_attn.out_proj": "lin_o",
            }
        },
    ),
)

FAMILIES = [QWEN3_5_MOE]
