"""ChatGLM2 and 3, and GLM-4's first form: `glm` under Megatron's names."""

from refold.spellings import (
    Config,
    Family,
    OwnCode,
    Spelling,
    Unsupported,
    gguf,
    join,
    parts,
    wrong_if,
)

_BASE = 10000.0
# Every release has these values, and no engine here obeys another.
_USUAL = {
    "multi_query_attention": True,
    "rmsnorm": True,
    "post_layer_norm": True,
    "original_rope": True,
    "add_bias_linear": False,
    "apply_residual_connection_post_layernorm": False,
}


def _with_rope_ratio(config: Config, facts: Config) -> Config:
    others = ("rope_theta", "rope_scaling", "partial_rotary_factor")
    own = {key: value for key, value in config.items() if key not in others}
    return own | {"rope_ratio": facts["rope_theta"] / _BASE}


CHATGLM = Family(
    name="chatglm",
    architecture="ChatGLMForConditionalGeneration",
    releases=("ChatGLM2", "ChatGLM3", "GLM-4-9B's first form", "CodeGeeX4"),
    own_code=OwnCode(kin="glm"),
    other_classes=("ChatGLMModel",),
    # The first ChatGLM, GLM-4V, and those with their own quantization or a trained prefix.
    foreign=("position_encoding_2d", "vision_config", "quantization_bit", "pre_seq_len"),
    tower=parts.decoder(
        (parts.ATTN_NORM, parts.attention(), parts.INTERLEAVED_PAIRS),
        parts.MLP_NORM,
        parts.mlp(),
        parts.usually(**_USUAL),
        parts.Part(restated=("rope_ratio",)),
    ),
    defaults={
        "vocab_size": 65024,
        "hidden_size": 4096,
        "intermediate_size": 13696,
        "num_hidden_layers": 28,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-05,
        "rope_theta": None,
        "rope_ratio": 1.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "partial_rotary_factor": 0.5,
        **_USUAL,
    },
    biases={"q k v": "attention_bias"},
    renamed={
        "num_layers": "num_hidden_layers",
        "padded_vocab_size": "vocab_size",
        "ffn_hidden_size": "intermediate_size",
        "kv_channels": "head_dim",
        "multi_query_group_num": "num_key_value_heads",
        "seq_length": "max_position_embeddings",
        "layernorm_epsilon": "rms_norm_eps",
        "add_qkv_bias": "attention_bias",
    },
    derive=lambda facts: {"rope_theta": facts["rope_theta"] or _BASE * facts["rope_ratio"]},
    hf=Spelling(
        engine="modeling_chatglm.py",
        rows={
            "transformer.embedding.word_embeddings": "embed",
            "transformer.encoder.layers.{layer}.input_layernorm": "attn_norm",
            "transformer.encoder.layers.{layer}.self_attention.query_key_value": join("q k v"),
            "transformer.encoder.layers.{layer}.self_attention.dense": "o",
            "transformer.encoder.layers.{layer}.post_attention_layernorm": "mlp_norm",
            "transformer.encoder.layers.{layer}.mlp.dense_h_to_4h": join("gate up"),
            "transformer.encoder.layers.{layer}.mlp.dense_4h_to_h": "down",
            "transformer.encoder.final_layernorm": "final_norm",
            "transformer.output_layer": "head",
        },
        respell=_with_rope_ratio,
        assumes={"partial_rotary_factor": 0.5, "rope_scaling": None, "hidden_act": "silu"},
    ),
    gguf=Spelling(
        engine="src/models/chatglm.cpp",
        borrowed=True,
        rows=gguf.DECODER | gguf.FUSED_QKV | gguf.FUSED_GATE_UP,
        keys={"tokenizer.ggml.pre": gguf.pre_tokenizer("glm4")},
        assumes={
            **gguf.EVEN_HEADS,
            "rope_ratio": wrong_if(
                lambda facts: facts["rope_ratio"] == 16 and facts["vocab_size"] < 100_000,
                "would multiply the rotary base by rope_ratio, as ChatGLM3 does. This looks like "
                "ChatGLM2-32K, whose code divides the positions by it. For that, give --set "
                "rope_ratio=1 --set rope_scaling.rope_type=linear --set rope_scaling.factor=16",
            ),
        },
    ),
    mlx=Unsupported("mlx-lm rotates the whole of each head, and this family half"),
)

FAMILIES = [CHATGLM]
