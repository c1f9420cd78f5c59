"""MPT: ALiBi, LayerNorm, and no biases."""

from dataclasses import replace

from refold.spellings import (
    ABSENT,
    ConfigKey,
    Family,
    Spelling,
    float_key,
    gguf,
    hf,
    join,
    parts,
    zero_is,
)

MPT = Family(
    name="mpt",
    architecture="MptForCausalLM",
    releases=("MPT",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(positions=parts.ALIBI),
        parts.EVEN_HEADS,
        parts.MLP_NORM,
        parts.mlp(gated=False),
        norms=parts.LAYER_NORMS,
    ),
    defaults={
        "vocab_size": 50368,
        "hidden_size": 2048,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": True,
        "layer_norm_eps": 1e-05,
        "expansion_ratio": 4,
        "logit_scale": None,
        "clip_qkv": None,
        "softmax_scale": None,
        "prefix_lm": False,
        "alibi_bias_max": 8,
        "uses_alibi": True,
        "norm_type": "low_precision_layernorm",
    },
    renamed={
        "d_model": "hidden_size",
        "n_heads": "num_attention_heads",
        "n_layers": "num_hidden_layers",
        "max_seq_len": "max_position_embeddings",
        "layer_norm_epsilon": "layer_norm_eps",
        "attn_config.clip_qkv": "clip_qkv",
        "attn_config.softmax_scale": "softmax_scale",
        "attn_config.prefix_lm": "prefix_lm",
        "attn_config.alibi_bias_max": "alibi_bias_max",
        "attn_config.alibi": "uses_alibi",
    },
    derive=lambda f: {
        "intermediate_size": f["expansion_ratio"] * f["hidden_size"],
        "hidden_act": "gelu",
    },
    hf=Spelling(
        engine="models/mpt",
        rows=hf.DECODER
        | {
            "transformer.wte": "embed",
            "transformer.blocks.{layer}.norm_1": "attn_norm",
            "transformer.blocks.{layer}.attn.Wqkv": join("q k v"),
            "transformer.blocks.{layer}.attn.out_proj": "o",
            "transformer.blocks.{layer}.norm_2": "mlp_norm",
            "transformer.blocks.{layer}.ffn.up_proj": "up",
            "transformer.blocks.{layer}.ffn.down_proj": "down",
            "transformer.norm_f": "final_norm",
        },
        assumes={"alibi_bias_max": 8},
    ),
    gguf=Spelling(
        engine="src/models/mpt.cpp",
        rows=gguf.DECODER | gguf.FUSED_QKV,
        keys={
            "feed_forward_length": ConfigKey(
                "intermediate_size",
                int,
                decode=lambda size, f: {"expansion_ratio": size // f["hidden_size"]},
            ),
            "attention.clamp_kqv": replace(
                zero_is(None, float_key("clip_qkv")),
                encode=lambda facts: facts["clip_qkv"] or ABSENT,
            ),
            "attention.max_alibi_bias": ConfigKey(
                "alibi_bias_max", float, 0, decode=lambda x, _: {"alibi_bias_max": int(x)}
            ),
            "tokenizer.ggml.pre": gguf.pre_tokenizer("mpt"),
        },
    ),
)

FAMILIES = [MPT]
