"""Chameleon's language model: LayerNorms on each head of q and k. Its images are tokens too."""

from refold.spellings import (
    Alone,
    Family,
    Multimodal,
    Spelling,
    bool_key,
    gguf,
    hf,
    parts,
    stored,
    wrong_if,
)

_LAYER_NORMS = parts.Part(
    code={"qk_norm": "layer_norm"}, restated=("model_parallel_size", "vq_config")
)

CHAMELEON = Family(
    name="chameleon",
    architecture="ChameleonForConditionalGeneration",
    releases=("Chameleon",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(qk_norm="each head"),
        _LAYER_NORMS,
        parts.MLP_NORM,
        parts.mlp(),
    ),
    defaults={
        "vocab_size": 65536,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 32,
        # With it, the norms come after each sublayer.
        "swin_norm": False,
    },
    biases={
        "q k v o": "attention_bias",
        "gate up down": "mlp_bias",
        "q_norm k_norm": True,
    },
    alone=Alone(None),
    hf=Spelling(
        engine="models/chameleon",
        rows=hf.DECODER
        | {
            "model.layers.{layer}.self_attn.q_norm": stored("q_norm", "... | half freq"),
            "model.layers.{layer}.self_attn.k_norm": stored("k_norm", "... | half freq"),
        },
    ),
    gguf=Spelling(
        engine="src/models/chameleon.cpp",
        rows=gguf.DECODER
        | gguf.INTERLEAVED_QK
        | {
            "blk.{layer}.attn_q_norm": stored("q_norm", "... | freq half"),
            "blk.{layer}.attn_k_norm": stored("k_norm", "... | freq half"),
        },
        keys={
            "swin_norm": bool_key("swin_norm", False),
            "tokenizer.ggml.pre": gguf.pre_tokenizer("chameleon"),
        },
        assumes={
            **gguf.EVEN_HEADS,
            "vocab_size": wrong_if(
                lambda f: f["vocab_size"] < 8196, "takes the tokens from 4 to 8195 to be images"
            ),
            "swin_norm": wrong_if(
                lambda facts: facts["swin_norm"],
                "leaves the residual out of the MLP's input under swin_norm, so its "
                "logits will differ",
            ),
        },
    ),
)

FAMILIES = [CHAMELEON]

WRAPPERS = [
    Multimodal(
        name="chameleon",
        architecture="ChameleonForConditionalGeneration",
        releases=("Chameleon",),
        text="chameleon",
        prefixes=(),
    ),
]
