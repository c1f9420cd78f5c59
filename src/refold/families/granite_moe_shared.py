"""Granite with experts, and a shared one."""

from refold.spellings import Family, Spelling, gguf, granite, hf, int_key, join, parts, stack

GRANITE_MOE_SHARED = Family(
    name="granitemoeshared",
    architecture="GraniteMoeSharedForCausalLM",
    releases=("Granite MoE with a shared expert",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(),
        parts.MLP_NORM,
        parts.experts(norm_topk_prob=True),
        parts.When("shared_intermediate_size", parts.shared_expert("shared_intermediate_size")),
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
        "shared_intermediate_size": 0,
    },
    biases={"q k v o": "attention_bias"},
    hf=Spelling(
        engine="models/granitemoeshared",
        rows=hf.DECODER
        | {
            "model.layers.{layer}.shared_mlp.input_linear": join("shared_gate shared_up"),
            "model.layers.{layer}.shared_mlp.output_linear": "shared_down",
        },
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
        name="granitemoe",
        engine="src/models/granite-moe.cpp",
        rows=gguf.DECODER | gguf.EXPERTS | gguf.INTERLEAVED_QK,
        keys={
            **granite.GGUF_KEYS,
            **gguf.EXPERT_COUNTS,
            "expert_shared_feed_forward_length": int_key("shared_intermediate_size", 0),
        },
        biases="q k v o",
        rope_scalings=("llama3", "longrope"),
    ),
)

FAMILIES = [GRANITE_MOE_SHARED]
