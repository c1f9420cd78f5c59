"""Seed-OSS: a Llama with biases on q, k and v."""

from refold.spellings import Family, Spelling, dialects, gguf, hf, megatron, mlx, parts

SEED_OSS = Family(
    name="seed_oss",
    architecture="SeedOssForCausalLM",
    releases=("Seed-OSS",),
    tower=parts.decoder(parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.mlp()),
    defaults={
        "vocab_size": 155136,
        "hidden_size": 4096,
        "intermediate_size": 27648,
        "num_hidden_layers": 64,
        "num_attention_heads": 80,
        "hidden_act": "silu",
        "max_position_embeddings": 524288,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "attention_bias": True,
    },
    biases={
        "q k v": "attention_bias",
        "o": "attention_out_bias",
        "gate up down": "mlp_bias",
    },
    hf=Spelling(engine="models/seed_oss", rows=hf.DECODER),
    gguf=Spelling(
        engine="src/models/seed-oss.cpp",
        rows=gguf.DECODER | gguf.MLP_NORM_AFTER_ATTENTION,
    ),
    mlx=Spelling(
        engine="models/seed_oss.py",
        rows=hf.DECODER,
        rope_scalings=mlx.ANY_SCALING,
    ),
    megatron=Spelling(engine="core/models/gpt/gpt_model.py", rows=megatron.DECODER),
    dialects=dialects.OF_LLAMA,
)

FAMILIES = [SEED_OSS]
