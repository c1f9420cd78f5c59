"""GLM-4: four norms, and half of each head rotates, in pairs side by side."""

from refold.spellings import Family, Spelling, gguf, hf, join, megatron, parts

_HF_ROWS = hf.DECODER | {
    "model.layers.{layer}.mlp.gate_up_proj": join("gate up"),
    "model.layers.{layer}.post_self_attn_layernorm": "attn_out_norm",
    "model.layers.{layer}.post_mlp_layernorm": "mlp_out_norm",
}

GLM4 = Family(
    name="glm4",
    architecture="Glm4ForCausalLM",
    releases=("GLM-4-0414", "GLM-Z1"),
    tower=parts.decoder(
        (parts.ATTN_NORM, parts.attention(), parts.INTERLEAVED_PAIRS),
        parts.ATTN_OUT_NORM,
        parts.MLP_NORM,
        parts.mlp(),
        parts.MLP_OUT_NORM,
    ),
    defaults={
        "vocab_size": 151552,
        "hidden_size": 4096,
        "intermediate_size": 13696,
        "num_hidden_layers": 40,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1.5625e-07,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
    },
    biases={"q k v": "attention_bias"},
    hf=Spelling(engine="models/glm4", rows=_HF_ROWS),
    gguf=Spelling(
        engine="src/models/glm4.cpp",
        claims=lambda keys: "rope.dimension_sections" not in keys,
        rows=gguf.DECODER | gguf.FUSED_GATE_UP,
        older=(gguf.FUSED_QKV,),
        keys={"tokenizer.ggml.pre": gguf.pre_tokenizer("glm4")},
    ),
    mlx=Spelling(
        engine="models/glm4.py",
        rows=_HF_ROWS,
        engine_keys={"rope_traditional": True},
        head="stored",
    ),
    megatron=Spelling(
        engine="slime, slime_plugins/models/glm4.py",
        rows=megatron.DECODER
        | {
            "decoder.layers.{layer}.post_self_attn_layernorm": "attn_out_norm",
            "decoder.layers.{layer}.post_mlp_layernorm": "mlp_out_norm",
        },
        keys={
            **megatron.switch("post_self_attn_layernorm", megatron.has("attn_out_norm")),
            **megatron.switch("post_mlp_layernorm", megatron.has("mlp_out_norm")),
        },
    ),
)

FAMILIES = [GLM4]
