"""Qwen3-VL's language model: Qwen3, with rotary sections for time, height and width."""

from refold.families.qwen3 import QWEN3
from refold.spellings import (
    Alone,
    Family,
    Spelling,
    gguf,
    hf,
    int_key,
    megatron,
    parts,
    unused,
    with_sections,
    wrong_if,
)

QWEN3_VL = Family(
    name="qwen3_vl_text",
    architecture="Qwen3VLTextModel",
    releases=("Qwen3-VL",),
    tower=parts.decoder(
        parts.ATTN_NORM, parts.attention(qk_norm="shared"), parts.MLP_NORM, parts.mlp()
    ),
    defaults={
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-06,
        "rope_theta": 500000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        # So many of the first layers add features of the vision tower.
        "num_deepstack_layers": 0,
        "num_key_value_heads": 32,
        "head_dim": 128,
    },
    biases={"q k v o": "attention_bias"},
    derive=lambda facts: with_sections(facts, 24, 20, 20),
    alone=Alone(QWEN3, {"use_sliding_window": False, "sliding_window": None}),
    hf=Spelling(engine="models/qwen3_vl", rows=hf.DECODER),
    gguf=Spelling(
        name="qwen3vl",
        engine="src/models/qwen3vl.cpp",
        rows=gguf.DECODER,
        keys={
            "rope.dimension_sections": gguf.rope_sections(interleaved=True),
            "n_deepstack_layers": int_key("num_deepstack_layers", 0),
        },
        assumes={
            "num_deepstack_layers": wrong_if(
                lambda facts: facts["num_deepstack_layers"] >= facts["num_hidden_layers"],
                "fails where the last layer takes features of the vision tower, as it does here",
            ),
        },
    ),
    megatron=Spelling(
        engine="core/models/gpt/gpt_model.py",
        rows=megatron.DECODER,
        assumes={"num_deepstack_layers": unused()},  # it follows from the tower
    ),
)

FAMILIES = [QWEN3_VL]
