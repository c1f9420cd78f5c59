"""Granite with experts."""

from refold.spellings import Family, Spelling, gguf, granite, hf, int_key, join, mlx, parts, stack

GRANITE_MOE = Family(
    name="granitemoe",
    architecture="GraniteMoeForCausalLM",
    releases=("Granite 3 MoE",),
    tower=parts.decoder(
        parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.experts(norm_topk_prob=True)
    ),
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "embedding_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "logits_scaling": 1.0,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    biases={"q k v o": "attention_bias"},
    hf=Spelling(
        engine="models/granitemoe",
        rows=hf.DECODER,
        forms={
            "fused": {
                "model.layers.{layer}.block_sparse_moe.router.layer": "router",
                "model.layers.{layer}.block_sparse_moe.input_linear": stack(
                    join("expert_gate expert_up")
                ),
                "model.layers.{layer}.block_sparse_moe.output_linear": stack("expert_down"),
            },
        },
        older=(
            {
                "model.layers.{layer}.block_sparse_moe.router": "router",
                "model.layers.{layer}.block_sparse_moe.experts.gate_up_proj{|}": stack(
                    join("expert_gate expert_up")
                ),
                "model.layers.{layer}.block_sparse_moe.experts.down_proj{|}": stack("expert_down"),
            },
        ),
        state_dict="older",
    ),
    gguf=Spelling(
        engine="src/models/granite-moe.cpp",
        claims=lambda keys: not keys.get("expert_shared_feed_forward_length"),
        rows=gguf.DECODER | gguf.EXPERTS | gguf.INTERLEAVED_QK,
        keys={
            **granite.GGUF_KEYS,
            **gguf.EXPERT_COUNTS,
            "expert_shared_feed_forward_length": int_key("shared_intermediate_size", 0),
        },
        biases="q k v o",
        rope_scalings=("llama3", "longrope"),
    ),
    mlx=Spelling(
        engine="models/granitemoe.py",
        rows=hf.DECODER
        | {
            "model.layers.{layer}.block_sparse_moe.router.layer": "router",
            "model.layers.{layer}.block_sparse_moe.switch_mlp.gate_proj": stack("expert_gate"),
            "model.layers.{layer}.block_sparse_moe.switch_mlp.up_proj": stack("expert_up"),
            "model.layers.{layer}.block_sparse_moe.switch_mlp.down_proj": stack("expert_down"),
        },
        types={
            "router": mlx.EIGHT_BITS,
            "o": mlx.EIGHT_BITS,
            "expert_down": mlx.EIGHT_BITS,
            "head": mlx.EIGHT_BITS,
        },
        keys=granite.MLX_KEYS,
        assumes=mlx.EVEN_HEADS,
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [GRANITE_MOE]
