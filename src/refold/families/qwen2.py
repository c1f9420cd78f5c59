"""Qwen2: a Llama with biases on q, k and v."""

from refold.spellings import (
    Family,
    Spelling,
    gguf,
    hf,
    join,
    layer_keys,
    megatron,
    mlc,
    mlx,
    parts,
    rtp_llm,
    written,
)

QWEN2 = Family(
    name="qwen2",
    architecture="Qwen2ForCausalLM",
    releases=("Qwen1.5", "Qwen2", "Qwen2.5", "QwQ"),
    tower=parts.decoder(parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.mlp()),
    defaults={
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 32,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "layer_types": None,
    },
    biases={"q k v": True},
    derive=parts.windows_from,
    layer_keys={"max_window_layers": layer_keys.leading},
    hf=Spelling(engine="models/qwen2", rows=hf.DECODER),
    gguf=Spelling(
        engine="src/models/qwen2.cpp",
        rows=gguf.DECODER,
        assumes=gguf.EVEN_HEADS,
    ),
    mlx=Spelling(
        engine="models/qwen2.py",
        rows=hf.DECODER,
        assumes={**mlx.EVEN_HEADS, **mlx.NO_WINDOW},
        rope_scalings=mlx.ANY_SCALING,
    ),
    megatron=Spelling(engine="core/models/gpt/gpt_model.py", rows=megatron.DECODER),
    mlc=Spelling(
        name="qwen2",
        engine="model/qwen2/qwen2_model.py",
        rows=mlc.DECODER | {"model.layers.{layer}.self_attn.c_attn": join("q k v")},
        keys={
            **mlc.fields(
                "num_key_value_heads rms_norm_eps rope_theta hidden_act tie_word_embeddings"
            ),
            "dtype": written("float32"),
        },
    ),
    rtp_llm=Spelling(
        name="qwen_2",
        engine="models/qwen_v2.py",
        rows=rtp_llm.DECODER,
        keys=rtp_llm.UNSCALED,
    ),
)

FAMILIES = [QWEN2]
