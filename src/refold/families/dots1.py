"""dots.llm1: Qwen3's attention with DeepSeek-V3's mixture."""

from refold.spellings import Family, Spelling, gguf, hf, layer_keys, mlx, parts, stack

DOTS1 = Family(
    name="dots1",
    architecture="Dots1ForCausalLM",
    releases=("dots.llm1",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(qk_norm="shared"),
        parts.MLP_NORM,
        parts.When("num_local_experts", parts.dense_first(parts.SIGMOID_MIXTURE), parts.mlp()),
    ),
    defaults={
        "vocab_size": 152064,
        "hidden_size": 4608,
        "intermediate_size": 10944,
        "num_hidden_layers": 62,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 32,
        "moe_intermediate_size": 1408,
        "num_local_experts": None,
        "num_experts_per_tok": None,
        "n_shared_experts": None,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": False,
        "sliding_window": 4096,
        "max_window_layers": 62,
        "layer_types": None,
    },
    biases={"q k v o": "attention_bias"},
    renamed={"n_routed_experts": "num_local_experts"},
    derive=lambda facts: parts.windows_from(facts | {"use_sliding_window": True}),
    layer_keys={
        "first_k_dense_replace": layer_keys.leading,
        "max_window_layers": layer_keys.leading,
    },
    hf=Spelling(
        engine="models/dots1",
        rows=hf.DECODER | hf.SHARED_EXPERTS | hf.ROUTER,
        forms=hf.EXPERT_FORMS,
    ),
    gguf=Spelling(
        engine="src/models/dots1.cpp",
        rows=gguf.DECODER | gguf.EXPERTS,
        keys=gguf.SIGMOID_ROUTING,
        assumes={
            "sliding_window": None,
            **gguf.SOME_GROUPS,
            **gguf.A_SHARED_EXPERT,
            **gguf.UNGROUPED_HEADS,
        },
        head="stored",
    ),
    mlx=Spelling(
        engine="models/dots1.py",
        rows=hf.DECODER
        | hf.SHARED_EXPERTS
        | hf.ROUTER
        | {
            "model.layers.{layer}.mlp.experts.gate_proj": stack("expert_gate"),
            "model.layers.{layer}.mlp.experts.up_proj": stack("expert_up"),
            "model.layers.{layer}.mlp.experts.down_proj": stack("expert_down"),
        },
        types={"router": mlx.FLOAT},
        engine_keys={"mlp_bias": False},
        assumes={**mlx.NO_WINDOW, "attention_bias": False},
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [DOTS1]
