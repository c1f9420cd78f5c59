"""Llama 3.2 Vision: a Llama with further layers that attend to an image, and its tower of tiles."""

from refold.spellings import (
    OUTSIDE,
    Alone,
    Config,
    Family,
    Multimodal,
    Spelling,
    Table,
    Unsupported,
    hf,
    layer_keys,
    mlx,
    parts,
    shaped,
    stored,
    vision,
    written,
    wrong_if,
)

_CROSSING = "cross_attention_layers"
_NO_GGUF = Unsupported("llama.cpp has no cross-attention")


def _gains(*names: str) -> parts.Part:
    """Return single numbers, whose tanh multiplies the result of a sublayer or a table."""
    return parts.Part(parts.roles(**dict.fromkeys(names, "one")), {"one": 1})


_CROSS_ATTENTION = parts.Part(
    parts.roles(cross_q="group* head* dim | hidden")
    | parts.roles(cross_k="group* dim | hidden", cross_v="group* dim | hidden")
    | parts.roles(parts.Trait.NORM, cross_q_norm="dim", cross_k_norm="dim")
    | parts.roles(cross_o="hidden | group* head* dim"),
    {
        "hidden": "hidden_size",
        "group": "num_key_value_heads",
        "head": lambda facts: facts["num_attention_heads"] // facts["num_key_value_heads"],
        "dim": "head_dim",
    },
)
# The tokens that stand for images have embeddings, and no rows in the head.
_EMBEDDING = parts.Part(
    parts.EMBEDDING.roles, {"hidden": "hidden_size", "vocab": lambda f: f["vocab_size"] + 8}
)
_TEXT_ROWS = hf.DECODER | {
    "model.layers.{layer}.cross_attn.q_proj": "cross_q",
    "model.layers.{layer}.cross_attn.k_proj": "cross_k",
    "model.layers.{layer}.cross_attn.v_proj": "cross_v",
    "model.layers.{layer}.cross_attn.q_norm": "cross_q_norm",
    "model.layers.{layer}.cross_attn.k_norm": "cross_k_norm",
    "model.layers.{layer}.cross_attn.o_proj": "cross_o",
    "model.layers.{layer}.cross_attn_attn_gate{|}": "cross_attn_gain",
    "model.layers.{layer}.cross_attn_mlp_gate{|}": "cross_mlp_gain",
}

MLLAMA = Family(
    name="mllama_text_model",
    architecture="MllamaForCausalLM",
    releases=("Llama 3.2 Vision",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.When(
            lambda facts: facts[parts.LAYER] in facts[_CROSSING],
            (_CROSS_ATTENTION, _gains("cross_attn_gain", "cross_mlp_gain")),
            parts.attention(),
        ),
        parts.MLP_NORM,
        parts.mlp(),
        parts.Part(facts=(_CROSSING,), neutral={"head_dim": None}),
        embedding=_EMBEDDING,
    ),
    defaults={
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 40,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "rope_theta": 500000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        _CROSSING: [3, 8, 13, 18, 23, 28, 33, 38],
    },
    layer_keys={_CROSSING: layer_keys.numbers},
    alone=Alone(None),
    own_cache=True,  # that of a crossing layer grows with the images
    hf=Spelling(engine="models/mllama", rows=_TEXT_ROWS),
    gguf=_NO_GGUF,
    mlx=Unsupported("only mlx-vlm runs it, with its tower"),
)


def _count_positions(facts: Config) -> int:
    return parts.patch_count(facts) + 1


# A row for each way of laying out an image's tiles, after one for no image.
_TILES = parts.Part(
    parts.roles(
        parts.Trait.LOOKUP,
        first_tiles="ratio | tile hidden",
        tile_positions="ratio | tile position hidden",
        last_tiles="ratio | tile hidden",
    ),
    {
        "ratio": lambda facts: len(facts["supported_aspect_ratios"]) + 1,
        "tile": "max_num_tiles",
        "position": _count_positions,
        "hidden": "hidden_size",
    },
)
# These follow all the other layers. They are numbered from 0 again, so they are listed beside them.
_GLOBAL_LAYER = (
    parts.norm("global_attn_norm"),
    *(parts.linear(f"global_{role}", "hidden_size", "hidden_size") for role in "qkvo"),
    parts.norm("global_mlp_norm"),
    parts.mlp(gated=False, prefix="global_"),
    _gains("global_attn_gain", "global_mlp_gain"),
)
_TOWER_ROWS: Table = {
    "vision_model.patch_embedding": shaped("patch", "hidden | color | row | col"),
    "vision_model.class_embedding{|}": "class_token",
    "vision_model.pre_tile_positional_embedding.embedding": "first_tiles",
    "vision_model.pre_tile_positional_embedding.gate{|}": "first_tiles_gain",
    "vision_model.gated_positional_embedding.embedding{|}": "positions",
    "vision_model.gated_positional_embedding.tile_embedding": "tile_positions",
    "vision_model.gated_positional_embedding.gate{|}": "tile_positions_gain",
    "vision_model.layernorm_pre": "first_norm",
    "vision_model.transformer.layers.{layer}.input_layernorm": "attn_norm",
    "vision_model.transformer.layers.{layer}.self_attn.q_proj": "q",
    "vision_model.transformer.layers.{layer}.self_attn.k_proj": "k",
    "vision_model.transformer.layers.{layer}.self_attn.v_proj": "v",
    "vision_model.transformer.layers.{layer}.self_attn.o_proj": "o",
    "vision_model.transformer.layers.{layer}.post_attention_layernorm": "mlp_norm",
    "vision_model.transformer.layers.{layer}.mlp.fc1": "up",
    "vision_model.transformer.layers.{layer}.mlp.fc2": "down",
    "vision_model.layernorm_post": "final_norm",
    "vision_model.post_tile_positional_embedding.embedding": "last_tiles",
    "vision_model.post_tile_positional_embedding.gate{|}": "last_tiles_gain",
    "vision_model.global_transformer.layers.{layer}.input_layernorm": "global_attn_norm",
    "vision_model.global_transformer.layers.{layer}.self_attn.q_proj": "global_q",
    "vision_model.global_transformer.layers.{layer}.self_attn.k_proj": "global_k",
    "vision_model.global_transformer.layers.{layer}.self_attn.v_proj": "global_v",
    "vision_model.global_transformer.layers.{layer}.self_attn.o_proj": "global_o",
    "vision_model.global_transformer.layers.{layer}.post_attention_layernorm": "global_mlp_norm",
    "vision_model.global_transformer.layers.{layer}.mlp.fc1": "global_up",
    "vision_model.global_transformer.layers.{layer}.mlp.fc2": "global_down",
    "vision_model.global_transformer.layers.{layer}.gate_attn{|}": "global_attn_gain",
    "vision_model.global_transformer.layers.{layer}.gate_ffn{|}": "global_mlp_gain",
    "multi_modal_projector": "project",
}

TOWER = Family(
    name="mllama_vision_model",
    architecture="MllamaVisionModel",
    tower=parts.Tower(
        (
            (parts.PATCHES, parts.CLASS_TOKEN, parts.patch_positions(_count_positions), _TILES),
            _gains("first_tiles_gain", "tile_positions_gain", "last_tiles_gain"),
            (parts.norm("first_norm"), parts.LAYER_NORMS),
        ),
        (
            vision.PLAIN_LAYER,
            parts.When(
                lambda facts: facts[parts.LAYER] < facts["num_global_layers"], _GLOBAL_LAYER
            ),
        ),
        (parts.FINAL_NORM, parts.linear("project", "vision_output_dim", "text_hidden_size")),
    ),
    defaults={
        "hidden_size": 1280,
        "intermediate_size": 5120,
        "num_hidden_layers": 32,
        "num_global_layers": 8,
        "num_attention_heads": 16,
        "num_channels": 3,
        "patch_size": 14,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-05,
        "image_size": 448,
        "max_num_tiles": 4,
        "vision_output_dim": 7680,
        "intermediate_layers_indices": [3, 7, 15, 23, 30],
        "supported_aspect_ratios": [[1, 1], [1, 2], [1, 3], [1, 4], [2, 1], [2, 2], [3, 1], [4, 1]],
    },
    renamed={"attention_heads": "num_attention_heads", "norm_eps": "layer_norm_eps"},
    biases={
        "first_norm attn_norm mlp_norm up down final_norm project": True,
        "global_attn_norm global_mlp_norm global_up global_down": True,
    },
    section="vision_config",
    hf=Spelling(rows=_TOWER_ROWS),
    gguf=_NO_GGUF,
    mlx=Spelling(
        engine="mlx_vlm/models/mllama/vision.py",
        rows={
            name.replace("vision_model", "vision_tower"): row for name, row in _TOWER_ROWS.items()
        }
        | {"vision_tower.patch_embedding": stored("patch", "hidden | row | col | color")},
        keys={"vision_config.num_attention_heads": written(lambda f: f["num_attention_heads"])},
        assumes={
            "hidden_act": "gelu",
            "layer_norm_eps": wrong_if(
                lambda facts: facts["layer_norm_eps"] != 1e-5,
                "obeys norm_eps before and after the layers too, where this model has 1e-5",
            ),
            # Its key for another number is one that transformers will not load.
            "supported_aspect_ratios": wrong_if(
                lambda facts: len(facts["supported_aspect_ratios"]) != 8,
                "needs eight ways of laying out tiles",
            ),
        },
    ),
)

FAMILIES = [MLLAMA]
WRAPPERS = [
    Multimodal(
        name="mllama",
        architecture="MllamaForConditionalGeneration",
        releases=("Llama 3.2 Vision",),
        text=MLLAMA.name,
        prefixes=OUTSIDE,
        towers=(TOWER,),
        tokens={"image_token_index": "<|image|>"},
        mlx={
            MLLAMA.name: Spelling(
                name="mllama",
                engine="mlx_vlm/models/mllama/language.py",
                rows=_TEXT_ROWS,
                prefixes=OUTSIDE,
                assumes={
                    "text_prompts": wrong_if(
                        lambda facts: bool(facts[_CROSSING]),
                        "runs the layers that attend to an image even for a prompt that has none, "
                        "and this model skips them. Prompts with an image are not affected",
                    )
                },
                rope_scalings=mlx.ANY_SCALING,
                head="stored",
            )
        },
    )
]
