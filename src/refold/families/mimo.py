"""MiMo-7B: a Qwen2 with an MTP layer."""

from refold.spellings import Family, OwnCode, Spelling, gguf, hf, layer_keys, mlx, parts

_LAYER = (parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.mlp())

MIMO = Family(
    name="mimo",
    architecture="MiMoForCausalLM",
    releases=("MiMo-7B",),
    own_code=OwnCode(kin="qwen2"),
    tower=parts.decoder(_LAYER, mtp=("num_nextn_predict_layers", _LAYER)),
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
        "num_nextn_predict_layers": 0,
    },
    biases={"q k v": True},
    derive=parts.windows_from,
    layer_keys={"max_window_layers": layer_keys.leading},
    hf=Spelling(
        engine="modeling_mimo.py",
        rows=hf.DECODER
        | {
            "model.mtp_layers.{mtp}.embed_tokens": "next_embed",
            "model.mtp_layers.{mtp}.token_layernorm": "next_embed_norm",
            "model.mtp_layers.{mtp}.hidden_layernorm": "next_hidden_norm",
            # Unlike other families', its columns take the hidden state first.
            "model.mtp_layers.{mtp}.input_proj": "next_join",
            "model.mtp_layers.{mtp}.final_layernorm": "next_final_norm",
            "model.mtp_layers.{mtp}.lm_head": "next_head",
        },
        mtp_prefix="model.mtp_layers.{mtp}.",
    ),
    gguf=Spelling(
        name="qwen2",
        engine="src/models/qwen2.cpp",
        borrowed=True,
        rows=gguf.DECODER,
        assumes=gguf.EVEN_HEADS,
    ),
    mlx=Spelling(
        engine="models/mimo.py",
        rows=hf.DECODER,
        assumes={**mlx.EVEN_HEADS, **mlx.NO_WINDOW},
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [MIMO]
