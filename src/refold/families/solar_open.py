"""Solar Open: GLM-4.5 with experts in every layer, and no MTP layer."""

from refold.spellings import Family, Spelling, gguf, hf, megatron, mlx, parts, written

SOLAR_OPEN = Family(
    name="solar_open",
    architecture="SolarOpenForCausalLM",
    releases=("Solar Open",),
    tower=parts.decoder(parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.SIGMOID_MIXTURE),
    defaults={
        "vocab_size": 196608,
        "hidden_size": 4096,
        "num_hidden_layers": 48,
        "num_attention_heads": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "rope_theta": 1000000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1280,
        "num_local_experts": 128,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
        "partial_rotary_factor": 1.0,
        "head_dim": 128,
    },
    biases={"q k v": "attention_bias"},
    renamed={"n_routed_experts": "num_local_experts"},
    hf=Spelling(
        engine="models/solar_open",
        rows=hf.DECODER | hf.SHARED_EXPERTS | hf.ROUTER,
        forms=hf.EXPERT_FORMS,
        # vLLM, models/glm4_moe.py, reads these.
        keys={
            "head_dim": written(lambda facts: facts["head_dim"]),
        },
    ),
    gguf=Spelling(
        name="glm4moe",
        engine="src/models/glm4-moe.cpp",
        borrowed=True,
        rows=gguf.DECODER | gguf.EXPERTS | gguf.MLP_NORM_AFTER_ATTENTION,
        keys={
            **gguf.SIGMOID_ROUTING,
            "leading_dense_block_count": written(0),
            **gguf.NO_MLP,
        },
        assumes={**gguf.SOME_GROUPS, **gguf.A_SHARED_EXPERT},
    ),
    mlx=Spelling(
        engine="models/solar_open.py",
        rows=hf.DECODER | hf.SHARED_EXPERTS | mlx.EXPERTS | hf.ROUTER,
        types={"router": mlx.FLOAT},
        keys={"first_k_dense_replace": written(0), "intermediate_size": written(1)},
        engine_keys={"use_qk_norm": False},
        head="stored",
    ),
    megatron=Spelling(
        engine="core/models/gpt/gpt_model.py",
        rows=megatron.DECODER | megatron.EXPERTS,
    ),
)

FAMILIES = [SOLAR_OPEN]
