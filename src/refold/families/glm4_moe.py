"""GLM-4.5 to 4.7: DeepSeek-V3's mixture with plain attention."""

from refold.spellings import Family, Spelling, gguf, hf, layer_keys, megatron, mlx, parts, written

GLM4_MOE = Family(
    name="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    releases=("GLM-4.5", "GLM-4.6", "GLM-4.7"),
    tower=parts.decoder(
        (parts.ATTN_NORM, parts.attention(qk_norm="shared"), parts.MLP_NORM),
        parts.dense_first(parts.SIGMOID_MIXTURE),
        mtp=(
            "num_nextn_predict_layers",
            (
                (parts.ATTN_NORM, parts.attention(qk_norm="shared"), parts.MLP_NORM),
                parts.SIGMOID_MIXTURE,
            ),
        ),
    ),
    defaults={
        "vocab_size": 151552,
        "hidden_size": 4096,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 8,
        "num_nextn_predict_layers": 1,
        "moe_intermediate_size": 1408,
        "num_local_experts": 128,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
        "first_k_dense_replace": 1,
        "partial_rotary_factor": 0.5,
    },
    biases={"q k v": "attention_bias"},
    optional={"q_norm k_norm": "use_qk_norm"},
    renamed={"n_routed_experts": "num_local_experts"},
    layer_keys={"first_k_dense_replace": layer_keys.leading},
    hf=Spelling(
        engine="models/glm4_moe",
        rows=hf.DECODER | hf.MTP | hf.SHARED_EXPERTS | hf.ROUTER,
        forms=hf.EXPERT_FORMS,
        # vLLM, models/glm4_moe.py, reads these.
        keys={
            "head_dim": written(lambda facts: facts["head_dim"]),
        },
    ),
    gguf=Spelling(
        name="glm4moe",
        engine="src/models/glm4-moe.cpp",
        claims=lambda keys: "rope.dimension_sections" not in keys,
        rows=gguf.DECODER | gguf.EXPERTS | gguf.MTP | gguf.MLP_NORM_AFTER_ATTENTION,
        keys=gguf.SIGMOID_ROUTING,
        assumes={**gguf.SOME_GROUPS, **gguf.A_SHARED_EXPERT},
    ),
    mlx=Spelling(
        engine="models/glm4_moe.py",
        rows=hf.DECODER | hf.SHARED_EXPERTS | mlx.EXPERTS | hf.ROUTER,
        types={"router": mlx.FLOAT},
        head="stored",
    ),
    megatron=Spelling(
        engine="core/models/gpt/gpt_model.py",
        rows=megatron.DECODER | megatron.EXPERTS | megatron.MTP,
    ),
)

FAMILIES = [GLM4_MOE]
