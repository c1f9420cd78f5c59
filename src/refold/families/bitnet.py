"""BitNet: one more norm inside attention, and one inside the MLP."""

from refold.spellings import Family, Spelling, Unsupported, gguf, hf, parts

_INSIDE_MLP = parts.Part(
    parts.roles(parts.Trait.NORM, mlp_inner_norm="ff"), {"ff": "intermediate_size"}
)

BITNET = Family(
    name="bitnet",
    architecture="BitNetForCausalLM",
    releases=("BitNet b1.58",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(),
        parts.norm("attn_inner_norm"),
        parts.MLP_NORM,
        parts.mlp(),
        _INSIDE_MLP,
    ),
    defaults={
        "vocab_size": 128256,
        "hidden_size": 2560,
        "intermediate_size": 6912,
        "num_hidden_layers": 30,
        "num_attention_heads": 20,
        "hidden_act": "relu2",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-05,
        "rope_theta": 500000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 5,
    },
    biases={"q k v o": "attention_bias"},
    hf=Spelling(
        engine="models/bitnet",
        rows=hf.DECODER
        | {
            "model.layers.{layer}.self_attn.attn_sub_norm": "attn_inner_norm",
            "model.layers.{layer}.mlp.ffn_sub_norm": "mlp_inner_norm",
        },
    ),
    gguf=Spelling(
        engine="src/models/bitnet.cpp",
        rows=gguf.DECODER
        | {
            "blk.{layer}.attn_sub_norm": "attn_inner_norm",
            "blk.{layer}.ffn_sub_norm": "mlp_inner_norm",
        },
        # SiLU is the activation of the first BitNets, and not of Microsoft's release.
        assumes={"hidden_act": "silu", **gguf.EVEN_HEADS},
        head="tied",
        biases="",
    ),
    mlx=Unsupported("mlx-lm runs it only from the packed ternary release"),
)

FAMILIES = [BITNET]
