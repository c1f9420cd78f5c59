"""The first release of GLM-4, which has two norms."""

from refold.spellings import Family, Spelling, gguf, hf, join, megatron, parts

GLM = Family(
    name="glm",
    architecture="GlmForCausalLM",
    releases=("GLM-4-9B",),
    tower=parts.decoder(
        (parts.ATTN_NORM, parts.attention(), parts.INTERLEAVED_PAIRS), parts.MLP_NORM, parts.mlp()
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
    hf=Spelling(
        engine="models/glm",
        rows=hf.DECODER | {"model.layers.{layer}.mlp.gate_up_proj": join("gate up")},
    ),
    gguf=Spelling(
        name="chatglm",
        engine="src/models/chatglm.cpp",
        rows=gguf.DECODER | gguf.FUSED_GATE_UP,
        older=(gguf.FUSED_QKV,),
        keys={"tokenizer.ggml.pre": gguf.pre_tokenizer("glm4")},
        assumes=gguf.EVEN_HEADS,
    ),
    mlx=Spelling(
        engine="models/glm.py",
        rows=hf.DECODER | {"model.layers.{layer}.mlp.gate_up_proj": join("gate up")},
        assumes={"partial_rotary_factor": 1.0},
    ),
    megatron=Spelling(engine="core/models/gpt/gpt_model.py", rows=megatron.DECODER),
)

FAMILIES = [GLM]
