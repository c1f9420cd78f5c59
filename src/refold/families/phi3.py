"""Phi-3 and Phi-4: a Llama with fused projections."""

from refold.spellings import (
    ConfigKey,
    Family,
    Spelling,
    dialects,
    gguf,
    hf,
    int_key,
    join,
    megatron,
    mlc,
    mlx,
    parts,
    rtp_llm,
    written,
    zero_is,
)

_HF_ROWS = hf.DECODER | {
    "model.layers.{layer}.self_attn.qkv_proj": join("q k v"),
    "model.layers.{layer}.mlp.gate_up_proj": join("gate up"),
}

PHI3 = Family(
    name="phi3",
    architecture="Phi3ForCausalLM",
    releases=("Phi-3", "Phi-3.5", "Phi-4"),
    tower=parts.decoder(parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.mlp()),
    defaults={
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 1.0,
        "sliding_window": None,
    },
    aliases={"max_sequence_length": "max_position_embeddings"},
    hf=Spelling(engine="models/phi3", rows=_HF_ROWS),
    gguf=Spelling(
        engine="src/models/phi3.cpp",
        rows=gguf.DECODER | gguf.FUSED_QKV | gguf.FUSED_GATE_UP,
        keys={
            "attention.sliding_window": gguf.WINDOW,
            "rope.scaling.original_context_length": zero_is(
                4096, int_key("original_max_position_embeddings")
            ),
            "tokenizer.ggml.pre": gguf.pre_tokenizer("dbrx"),
        },
        assumes={**gguf.EVEN_HEADS, "sliding_window": None},
        rope_scalings=("longrope",),
    ),
    mlx=Spelling(
        engine="models/phi3.py",
        rows=_HF_ROWS,
        assumes={**mlx.EVEN_HEADS, **mlx.NO_WINDOW},
        rope_scalings=("linear", "longrope"),
    ),
    megatron=Spelling(engine="core/models/gpt/gpt_model.py", rows=megatron.DECODER),
    mlc=Spelling(
        name="phi3",
        engine="model/phi3/phi3_model.py",
        rows=mlc.DECODER
        | {
            "transformer.embd": "embed",
            "transformer.h.{layer}.ln": "attn_norm",
            "transformer.h.{layer}.mixer.qkv_proj": join("q k v"),
            "transformer.h.{layer}.mixer.out_proj": "o",
            "transformer.h.{layer}.post_attention_layernorm": "mlp_norm",
            "transformer.h.{layer}.mlp.gate_up_proj": join("gate up"),
            "transformer.h.{layer}.mlp.down_proj": "down",
            "transformer.norm": "final_norm",
        },
        keys={
            **mlc.fields(
                "num_key_value_heads rms_norm_eps partial_rotary_factor "
                "tie_word_embeddings max_position_embeddings"
            ),
            "original_max_position_embeddings": ConfigKey(
                "original_max_position_embeddings",
                decode=lambda size, _: {"original_max_position_embeddings": size} if size else {},
            ),
            **mlc.BASE,
            **mlc.one_scaling("longrope", "type", "short_factor", "long_factor"),
            "model_type": written("phi3"),
        },
    ),
    rtp_llm=(
        Spelling(
            name="mistral",
            engine="models/llama.py",
            rows=rtp_llm.DECODER,
            when=rtp_llm.has_window,
            keys={**rtp_llm.SCALED, "model_type": written("mistral")},
        ),
        Spelling(
            name="llama",
            engine="models/llama.py",
            rows=rtp_llm.DECODER,
            keys={**rtp_llm.SCALED, "model_type": written("llama")},
        ),
    ),
    dialects=dialects.OF_LLAMA,
)

FAMILIES = [PHI3]
