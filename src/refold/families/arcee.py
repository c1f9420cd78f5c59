"""Arcee's AFM: a Llama whose MLP has a squared ReLU and no gate."""

from refold.spellings import Family, Spelling, gguf, hf, parts

ARCEE = Family(
    name="arcee",
    architecture="ArceeForCausalLM",
    releases=("AFM",),
    tower=parts.decoder(parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.mlp(gated=False)),
    defaults={
        "vocab_size": 32000,
        "hidden_size": 2560,
        "intermediate_size": 18432,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "relu2",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "head_dim": None,
    },
    biases={"q k v o": "attention_bias", "up down": "mlp_bias"},
    hf=Spelling(engine="models/arcee", rows=hf.DECODER),
    gguf=Spelling(
        engine="src/models/arcee.cpp",
        rows=gguf.DECODER | gguf.INTERLEAVED_QK,
        rope_scalings=("llama3",),
    ),
)

FAMILIES = [ARCEE]
