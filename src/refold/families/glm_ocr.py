"""GLM-OCR's language model: GLM-4V's, smaller and without biases."""

from refold.families.glm4 import GLM4
from refold.spellings import Alone, Family, Spelling, gguf, hf, join, order, parts, with_sections

GLM_OCR = Family(
    name="glm_ocr_text",
    architecture="GlmOcrTextModel",
    releases=("GLM-OCR",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.ATTENTION_IN_SPANS,
        parts.ATTN_OUT_NORM,
        parts.MLP_NORM,
        parts.mlp(),
        parts.MLP_OUT_NORM,
    ),
    defaults={
        "vocab_size": 59392,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 1.0,
        "attention_bias": False,
    },
    biases={"q k v": "attention_bias"},
    derive=lambda facts: with_sections(facts, 8, 12, 12),
    alone=Alone(GLM4),
    hf=Spelling(
        engine="models/glm_ocr",
        rows=hf.DECODER
        | {
            "model.layers.{layer}.mlp.gate_up_proj": join("gate up"),
            "model.layers.{layer}.post_self_attn_layernorm": "attn_out_norm",
            "model.layers.{layer}.post_mlp_layernorm": "mlp_out_norm",
        },
    ),
    gguf=Spelling(
        name="glm4",
        engine="src/models/glm4.cpp",
        borrowed=True,
        # With sections, llama.cpp rotates pairs that lie apart.
        rows=gguf.DECODER
        | gguf.FUSED_GATE_UP
        | {
            "blk.{layer}.attn_q": order("q", "half freq", within="span"),
            "blk.{layer}.attn_k": order("k", "half freq", within="span"),
        },
        keys={
            "rope.dimension_sections": gguf.rope_sections(interleaved=False),
            "tokenizer.ggml.pre": gguf.pre_tokenizer("glm4"),
        },
    ),
)

FAMILIES = [GLM_OCR]
