"""Llama 4's vision tower, whose patches go through an MLP in squares, and then a projection."""

from refold.families.llama4 import LLAMA4
from refold.spellings import (
    ABSENT,
    OUTSIDE,
    ConfigKey,
    Family,
    Multimodal,
    Spelling,
    mlx,
    parts,
    qwen_vision,
    vision,
    written,
    wrong_if,
)

_ROWS = {
    "vision_model.class_embedding{|}": "class_token",
    "vision_model.positional_embedding_vlm{|}": "positions",
    "vision_model.patch_embedding.linear": "patch",
    "vision_model.layernorm_pre": "first_norm",
    "vision_model.model.layers.{layer}.input_layernorm": "attn_norm",
    "vision_model.model.layers.{layer}.self_attn.q_proj": "q",
    "vision_model.model.layers.{layer}.self_attn.k_proj": "k",
    "vision_model.model.layers.{layer}.self_attn.v_proj": "v",
    "vision_model.model.layers.{layer}.self_attn.o_proj": "o",
    "vision_model.model.layers.{layer}.post_attention_layernorm": "mlp_norm",
    "vision_model.model.layers.{layer}.mlp.fc1": "up",
    "vision_model.model.layers.{layer}.mlp.fc2": "down",
    "vision_model.layernorm_post": "final_norm",
    "vision_model.vision_adapter.mlp.fc1": "adapt_up",
    "vision_model.vision_adapter.mlp.fc2": "adapt",
    "multi_modal_projector.linear_1": "project",
}

TOWER = Family(
    name="llama4_vision_model",
    architecture="Llama4VisionModel",
    tower=parts.Tower(
        (
            parts.PATCHES,
            parts.CLASS_TOKEN,
            parts.patch_positions(lambda f: parts.patch_count(f) + 1),
            parts.norm("first_norm"),
        ),
        vision.PLAIN_LAYER,
        (
            parts.FINAL_NORM,
            parts.projector(
                "intermediate_size", "projector_input_dim", "projector_output_dim", "adapt"
            ),
            parts.linear("project", "vision_output_dim", "text_hidden_size"),
        ),
    ),
    defaults={
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "hidden_size": 768,
        "intermediate_size": 5632,
        "num_hidden_layers": 34,
        "num_attention_heads": 16,
        "num_channels": 3,
        "image_size": 448,
        "patch_size": 14,
        "hidden_act": "gelu",
        "rope_theta": 10000.0,
        "pixel_shuffle_ratio": 0.5,
        "projector_input_dim": 4096,
        "projector_output_dim": 4096,
        "vision_output_dim": 7680,
    },
    biases={"first_norm attn_norm q k v o mlp_norm up down final_norm": True},
    section="vision_config",
    hf=Spelling(
        rows=_ROWS,
        keys={
            **vision.PIXEL_KEYS,
            "preprocessor.size": vision.square("height", "width"),
            "processor.patch_size": vision.repeated("patch_size"),
            "processor.pixel_shuffle_ratio": vision.repeated("pixel_shuffle_ratio"),
            "preprocessor.image_processor_type": written("Llama4ImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="llama4",
        engine="tools/mtmd/models/llama4.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "v.patch_embd": "patch",
            "mm.model.fc": "project",
            "mm.model.mlp.1": "adapt_up",
            "mm.model.mlp.2": "adapt",
        },
        keys={
            **qwen_vision.MMPROJ_KEYS,
            "vision.attention.layer_norm_epsilon": written(1e-05),
            "vision.projector.scale_factor": ConfigKey(
                "pixel_shuffle_ratio",
                int,
                encode=lambda f: round(1 / f["pixel_shuffle_ratio"]),
                decode=lambda n, _: {"pixel_shuffle_ratio": 1 / n},
            ),
            "mm.model.mlp.2.weight": ConfigKey(
                encode=lambda _: ABSENT,
                decode=lambda s, _: dict.fromkeys(
                    ("projector_input_dim", "projector_output_dim", "vision_output_dim"), s[0]
                ),
            ),
        },
        assumes={
            "vision_tower": wrong_if(
                lambda _: True,
                "gives the tokens of a tile column by column, and transformers row by row",
            ),
        },
    ),
    mlx=Spelling(
        engine="mlx_vlm/models/llama4/vision.py",
        rows=_ROWS,
        keys={
            "vision_config.model_type": written("llama4_vision_model"),
            # It needs these, and they change nothing.
            "vision_config.initializer_range": written(0.02),
            "vision_config.norm_eps": written(1e-5),
            "vision_config.projector_dropout": written(0.0),
            "vision_config.vision_feature_layer": written(-1),
            "vision_config.vision_feature_select_strategy": written("default"),
        },
        assumes={"hidden_act": "quick_gelu"},
    ),
)

WRAPPERS = [
    Multimodal(
        name="llama4",
        architecture="Llama4ForConditionalGeneration",
        releases=("Llama 4",),
        text="llama4_text",
        prefixes=OUTSIDE,
        released_widths=(1408,),
        towers=(TOWER,),
        tokens={
            "boi_token_index": "<|image_start|>",
            "eoi_token_index": "<|image_end|>",
            "image_token_index": "<|patch|>",
        },
        mlx={LLAMA4.name: mlx.in_vlm(LLAMA4, "mlx_vlm/models/llama4/language.py")},
    ),
]
