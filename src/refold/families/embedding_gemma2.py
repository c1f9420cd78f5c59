"""EmbeddingGemma 2's text model: Gemma 4's layers, looking both ways, and a last projection."""

from dataclasses import replace

from refold.families.gemma4 import GGUF_ATTENTION_KEYS, SIZES_IN_LAYER, list_layer_sizes
from refold.spellings import (
    OUTSIDE,
    Config,
    Family,
    Multimodal,
    Spelling,
    computed,
    gguf,
    int_key,
    layer_keys,
    parts,
    per_layer,
    with_rope_by_layer_type,
)

_LAYER_INPUTS = replace(  # they are made of the embedding alone, with no table of their own
    parts.PER_LAYER_EMBEDDING,
    roles={n: role for n, role in parts.PER_LAYER_EMBEDDING.roles.items() if n != "layer_embed"},
    axes={axis: size for axis, size in parts.PER_LAYER_EMBEDDING.axes.items() if axis != "token"},
)
_PROJECTION = parts.Part(
    parts.roles(project="output | hidden"), {"output": "embedding_dim", "hidden": "hidden_size"}
)
_ATTENTION = (
    parts.attention(qk_norm="shared"),
    parts.Part(code={"attention_scale": 1.0, "v_norm": True}),
    parts.Part(
        restated=(
            "global_head_dim",
            "num_global_key_value_heads",
            "per_layer_config",
            "hidden_activation",
        )
    ),
    parts.LOCAL_ROTARY,
)


def _derive_facts(facts: Config) -> Config:
    kinds = parts.full_every(facts["sliding_window_pattern"], facts)
    return list_layer_sizes(facts | {"layer_types": kinds}, own_groups=True)


EMBEDDING_GEMMA2 = Family(
    name="embedding_gemma2_text",
    architecture="EmbeddingGemma2TextModel",
    releases=("EmbeddingGemma 2",),
    tower=parts.decoder(
        (parts.ATTN_NORM, parts.Varying(_ATTENTION, SIZES_IN_LAYER), parts.ATTN_OUT_NORM),
        (parts.MLP_NORM, parts.mlp(), parts.MLP_OUT_NORM),
        (parts.PER_LAYER_INPUT, parts.Part(parts.roles(layer_scale="one"), {"one": 1})),
        embedding=(parts.SCALED_EMBEDDING, _LAYER_INPUTS, parts.BIDIRECTIONAL),
        head=(parts.FINAL_NORM, _PROJECTION, parts.UNTIED),
    ),
    defaults={
        "vocab_size": 262144,
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 24,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "num_global_key_value_heads": 1,
        "global_head_dim": 512,
        "per_layer_config": None,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-06,
        "rope_theta": 1000000.0,
        "rope_scaling": None,
        "rope_local_base_freq": 10000.0,
        "rope_local_scaling": None,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
        "layer_types": None,
        "hidden_size_per_layer_input": 512,
        "embedding_dim": 768,
    },
    biases={"q k v o": "attention_bias"},
    derive=_derive_facts,
    layer_keys={"hidden_size_per_layer_input": layer_keys.entangling},
    hf=Spelling(
        engine="models/embedding_gemma2",
        rows={
            "embed_tokens": "embed",
            "ple.per_layer_model_projection": "layer_embed_mix",
            "ple.per_layer_projection_norm": "layer_embed_norm",
            "layers.{layer}.input_layernorm": "attn_norm",
            "layers.{layer}.self_attn.q_proj": "q",
            "layers.{layer}.self_attn.k_proj": "k",
            "layers.{layer}.self_attn.v_proj": "v",
            "layers.{layer}.self_attn.q_norm": "q_norm",
            "layers.{layer}.self_attn.k_norm": "k_norm",
            "layers.{layer}.self_attn.o_proj": "o",
            "layers.{layer}.post_attention_layernorm": "attn_out_norm",
            "layers.{layer}.pre_feedforward_layernorm": "mlp_norm",
            "layers.{layer}.mlp.gate_proj": "gate",
            "layers.{layer}.mlp.up_proj": "up",
            "layers.{layer}.mlp.down_proj": "down",
            "layers.{layer}.post_feedforward_layernorm": "mlp_out_norm",
            "layers.{layer}.ple_block.per_layer_input_gate": "layer_input_gate",
            "layers.{layer}.ple_block.per_layer_projection": "layer_input_up",
            "layers.{layer}.ple_block.post_per_layer_input_norm": "layer_input_norm",
            "layers.{layer}.layer_scalar{|}": "layer_scale",
            "norm": "final_norm",
            "embedding_projection": "project",
        },
        respell=with_rope_by_layer_type,
    ),
    gguf=Spelling(
        name="gemma-embedding2",
        engine="src/models/gemma-embedding2.cpp",
        rows=gguf.DECODER
        | per_layer.GGUF_ROWS
        | {"blk.{layer}.layer_output_scale": "layer_scale", "output": "project"},
        keys={
            **GGUF_ATTENTION_KEYS,
            # llama.cpp counts the tokens on both sides.
            "attention.sliding_window": replace(
                int_key("sliding_window", required=True),
                encode=lambda facts: 2 * facts["sliding_window"],
                decode=lambda size, _: {"sliding_window": size // 2},
            ),
            "attention.causal": computed(False, bool),
            "embedding_length_per_layer_input": int_key(
                "hidden_size_per_layer_input", required=True
            ),
            "embedding_length_out": int_key("embedding_dim", required=True),
        },
        assumes={**gguf.A_SLIDING_LAYER, "rope_scaling": None},
        biases="",
    ),
)

FAMILIES = [EMBEDDING_GEMMA2]

WRAPPERS = [
    Multimodal(
        name="embedding_gemma2",
        architecture="EmbeddingGemma2Model",
        releases=("EmbeddingGemma 2",),
        text="embedding_gemma2_text",
        prefixes=OUTSIDE,
    ),
]
