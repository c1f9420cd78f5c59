"""Qwen2.5-VL's language model, which computes as Qwen2-VL's."""

from refold.families.qwen2 import QWEN2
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
)

QWEN2_5_VL = Family(
    name="qwen2_5_vl_text",
    architecture="Qwen2_5_VLTextModel",
    releases=("Qwen2.5-VL",),
    tower=parts.decoder(parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.mlp()),
    defaults={
        "vocab_size": 152064,
        "hidden_size": 8192,
        "intermediate_size": 29568,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-05,
        "rope_theta": 1000000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 80,
        "layer_types": None,
    },
    biases={"q k v": True},
    derive=lambda facts: parts.windows_from(facts) | with_sections(facts, 16, 24, 24),
    layer_keys={"max_window_layers": layer_keys.leading},
    alone=Alone(QWEN2),
    hf=Spelling(engine="models/qwen2_5_vl", rows=hf.DECODER),
    gguf=Spelling(
        name="qwen2vl",
        engine="src/models/qwen2vl.cpp",
        borrowed=True,
        rows=gguf.DECODER,
        keys={"rope.dimension_sections": gguf.rope_sections(interleaved=False)},
        assumes=gguf.EVEN_HEADS,
    ),
    megatron=Spelling(engine="core/models/gpt/gpt_model.py", rows=megatron.DECODER),
)

FAMILIES = [QWEN2_5_VL]
