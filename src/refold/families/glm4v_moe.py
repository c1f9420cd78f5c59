"""GLM-4.5V's language model: GLM-4.5, with rotary sections."""

from refold.families.glm4_moe import GLM4_MOE
from refold.spellings import (
    Alone,
    Family,
    Spelling,
    gguf,
    hf,
    layer_keys,
    megatron,
    parts,
    with_sections,
    written,
)

GLM4V_MOE = Family(
    name="glm4v_moe_text",
    architecture="Glm4vMoeTextModel",
    releases=("GLM-4.5V",),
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
        "vocab_size": 151424,
        "hidden_size": 4096,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "hidden_act": "silu",
        "max_position_embeddings": 65536,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 8,
        "num_nextn_predict_layers": 0,
        "moe_intermediate_size": 1408,
        "num_local_experts": 128,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
        "first_k_dense_replace": 1,
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
    },
    biases={"q k v": "attention_bias"},
    optional={"q_norm k_norm": "use_qk_norm"},
    renamed={"n_routed_experts": "num_local_experts"},
    derive=lambda facts: with_sections(facts, 8, 12, 12),
    layer_keys={"first_k_dense_replace": layer_keys.leading},
    alone=Alone(GLM4_MOE),
    hf=Spelling(
        engine="models/glm4v_moe",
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
        claims=lambda keys: (
            {"rope.dimension_sections": gguf.rope_sections(interleaved=False)}.keys() <= keys.keys()
        ),
        rows=gguf.DECODER | gguf.EXPERTS | gguf.MTP | gguf.MLP_NORM_AFTER_ATTENTION,
        keys={
            **gguf.SIGMOID_ROUTING,
            "rope.dimension_sections": gguf.rope_sections(interleaved=False),
        },
        assumes={**gguf.SOME_GROUPS, **gguf.A_SHARED_EXPERT},
    ),
    megatron=Spelling(
        engine="core/models/gpt/gpt_model.py",
        rows=megatron.DECODER | megatron.EXPERTS | megatron.MTP,
    ),
)

FAMILIES = [GLM4V_MOE]
