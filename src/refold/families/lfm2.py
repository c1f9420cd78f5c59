"""LFM2: short convolutions in most layers, and attention in the others."""

import math
from dataclasses import replace

from refold.spellings import (
    Config,
    Family,
    Spelling,
    Table,
    gguf,
    hf,
    int_key,
    join,
    layer_keys,
    mlx,
    parts,
    shaped,
    written,
)

MIXER = (
    parts.Part(derive=lambda _: {"hidden_act": "silu"}),  # its code reads no such key
    parts.ATTN_NORM,
    parts.When(parts.recurs, parts.SHORT_CONVOLUTION, parts.attention(qk_norm="shared")),
    parts.MLP_NORM,
)


def _mlp_width(facts: Config) -> int:
    factor, step = facts["block_ffn_dim_multiplier"], facts["block_multiple_of"]
    width: int = (
        int(2 * facts["intermediate_size"] / 3)
        if facts["block_auto_adjust_ff_dim"]
        else facts["intermediate_size"]
    )
    if facts["block_auto_adjust_ff_dim"] and factor is not None:
        return int(math.ceil(int(factor * width) / step) * step)
    return width


def list_layer_types(facts: Config) -> Config:
    attending, layers = facts.get("full_attn_idxs"), range(facts["num_hidden_layers"])
    kinds = [parts.FULL if attending is None or layer in attending else "conv" for layer in layers]
    return {"layer_types": facts["layer_types"] or kinds}


_WIDTH_KEY = replace(
    int_key("intermediate_size", required=True),
    encode=lambda facts: _mlp_width(dict(facts)),
    decode=lambda width, _: {
        "intermediate_size": width,
        "block_ff_dim": width,
        "block_auto_adjust_ff_dim": False,
    },
)

HF_ROWS = hf.DECODER | {
    "model.layers.{layer}.operator_norm": "attn_norm",
    "model.layers.{layer}.conv.in_proj": join("conv_in_gate conv_out_gate conv_in"),
    "model.layers.{layer}.conv.conv": shaped("conv", "... | 1 | kernel"),
    "model.layers.{layer}.conv.out_proj": "conv_out",
    "model.layers.{layer}.self_attn.q_layernorm": "q_norm",
    "model.layers.{layer}.self_attn.k_layernorm": "k_norm",
    "model.layers.{layer}.self_attn.out_proj": "o",
    "model.layers.{layer}.ffn_norm": "mlp_norm",
    "model.layers.{layer}.feed_forward.w1": "gate",
    "model.layers.{layer}.feed_forward.w3": "up",
    "model.layers.{layer}.feed_forward.w2": "down",
    "model.embedding_norm": "final_norm",
}
GGUF_CONVOLUTION: Table = {
    "blk.{layer}.shortconv.in_proj": join("conv_in_gate conv_out_gate conv_in"),
    "blk.{layer}.shortconv.conv": "conv",
    "blk.{layer}.shortconv.out_proj": "conv_out",
}

LFM2 = Family(
    name="lfm2",
    architecture="Lfm2ForCausalLM",
    releases=("LFM2",),
    tower=parts.decoder(MIXER, parts.Varying(parts.mlp(), {"intermediate_size": _mlp_width})),
    defaults={
        "vocab_size": 65536,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-05,
        "rope_theta": 1000000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "num_key_value_heads": 8,
        "conv_L_cache": 3,
        "layer_types": None,
        "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": True,
    },
    biases={"conv_in_gate conv_out_gate conv_in conv conv_out": "conv_bias"},
    renamed={"norm_eps": "rms_norm_eps"},
    aliases={"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"},
    derive=list_layer_types,
    layer_keys={"full_attn_idxs": layer_keys.numbers},
    hf=Spelling(
        engine="models/lfm2",
        rows=HF_ROWS,
        # vLLM, models/lfm2.py, reads these.
        keys={
            "block_dim": written(lambda facts: facts["hidden_size"]),
            "conv_dim": written(lambda facts: facts["hidden_size"]),
        },
    ),
    gguf=Spelling(
        engine="src/models/lfm2.cpp",
        claims=lambda keys: gguf.has_one_size(keys) and not keys.get("attention.sliding_window"),
        rows=gguf.DECODER | GGUF_CONVOLUTION | {"token_embd_norm": "final_norm"},
        keys={
            **gguf.attention_layers(
                lambda marks, _: {"layer_types": [parts.FULL if m else "conv" for m in marks]}
            ),
            "shortconv.l_cache": int_key("conv_L_cache", required=True),
            "feed_forward_length": _WIDTH_KEY,
        },
        assumes={**gguf.EVEN_HEADS, **gguf.ONLY_CAUSAL},
    ),
    mlx=Spelling(
        engine="models/lfm2.py",
        rows=HF_ROWS | {"model.layers.{layer}.conv.conv": shaped("conv", "... | kernel | 1")},
        keys={"block_dim": written(lambda facts: facts["hidden_size"])},
        assumes=mlx.EVEN_HEADS,
        head="tied",
    ),
)

FAMILIES = [LFM2]
