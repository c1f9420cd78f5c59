"""ERNIE 4.5: a Llama whose rotary pairs lie side by side in transformers too."""

from refold.spellings import Family, Spelling, dialects, gguf, hf, megatron, parts

ERNIE4_5 = Family(
    name="ernie4_5",
    architecture="Ernie4_5ForCausalLM",
    releases=("ERNIE 4.5 0.3B",),
    tower=parts.decoder(parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.mlp()),
    defaults={
        "vocab_size": 103424,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 18,
        "num_attention_heads": 16,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "rope_theta": 500000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "num_key_value_heads": 2,
        "head_dim": 128,
    },
    biases={"q k v o gate up down": "use_bias"},
    hf=Spelling(
        engine="models/ernie4_5",
        rows=hf.DECODER | hf.INTERLEAVED_QK,
    ),
    gguf=Spelling(
        engine="src/models/ernie4-5.cpp",
        rows=gguf.DECODER | gguf.INTERLEAVED_QK,
    ),
    mlx=Spelling(
        engine="models/ernie4_5.py",
        rows=hf.DECODER | hf.INTERLEAVED_QK,
    ),
    megatron=Spelling(engine="core/models/gpt/gpt_model.py", rows=megatron.DECODER),
    dialects=dialects.OF_LLAMA,
)

FAMILIES = [ERNIE4_5]
