"""Mistral: a Llama with a sliding window."""

from refold.spellings import (
    Family,
    Spelling,
    dialects,
    gguf,
    hf,
    megatron,
    mlc,
    mlx,
    parts,
    rtp_llm,
    written,
)

MISTRAL = Family(
    name="mistral",
    architecture="MistralForCausalLM",
    releases=("Mistral 7B", "Mistral NeMo", "Mistral Small"),
    tower=parts.decoder(parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.mlp()),
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    aliases={"max_sequence_length": "max_position_embeddings"},
    hf=Spelling(engine="models/mistral", rows=hf.DECODER),
    gguf=(
        Spelling(
            name="llama",
            engine="src/models/llama.cpp",
            borrowed=True,
            rows=gguf.DECODER | gguf.INTERLEAVED_QK,
            rope_scalings=("llama3", "longrope"),
        ),
        Spelling(
            # llama.cpp's name for a Mistral that came with a vision tower.
            name="mistral3",
            engine="src/models/mistral3.cpp",
            claims=lambda keys: not keys.keys() & {"attention.temperature_scale", "expert_count"},
            rows=gguf.DECODER | gguf.INTERLEAVED_QK,
            assumes={"sliding_window": None},
            rope_scalings=("llama3", "longrope"),
        ),
    ),
    mlx=Spelling(
        engine="models/llama.py",
        rows=hf.DECODER,
        engine_keys={"attention_bias": False, "mlp_bias": False},
        assumes=mlx.NO_WINDOW,
        rope_scalings=mlx.ANY_SCALING,
    ),
    megatron=Spelling(engine="core/models/gpt/gpt_model.py", rows=megatron.DECODER),
    mlc=Spelling(
        name="mistral",
        engine="model/mistral/mistral_model.py",
        rows=mlc.DECODER,
        keys={
            **mlc.fields("head_dim num_key_value_heads rms_norm_eps"),
            **mlc.BASE,
            "sliding_window_size": mlc.WINDOW_SIZE,
            "attention_sink_size": written(4),
        },
        # Beyond its window, it also attends to the first four tokens.
        assumes={"sliding_window": None},
        head="stored",
    ),
    rtp_llm=Spelling(
        name="mistral",
        engine="models/llama.py",
        rows=rtp_llm.DECODER,
        keys=rtp_llm.SCALED,
    ),
    dialects=dialects.OF_LLAMA,
)

FAMILIES = [MISTRAL]
