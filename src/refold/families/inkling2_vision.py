"""Inkling 2's vision tower: a class token, learned and rotary positions, and scaled branches."""

import math
from dataclasses import replace

from refold.spellings import (
    Config,
    Family,
    Multimodal,
    Spelling,
    int_key,
    parts,
    qwen_vision,
    stored,
    vision,
    written,
)


def _mlp_width(facts: Config) -> Config:
    usual = int(facts["hidden_size"] * facts.get("mlp_ratio", 4.0))
    return {"intermediate_size": facts["intermediate_size"] or usual}


TOWER = Family(
    name="inkling2_vision",
    architecture="Inkling2VisionModel",
    tower=parts.Tower(
        (
            (parts.PATCHES, parts.patch_positions(lambda facts: facts["posemb_grid_size"] ** 2)),
            parts.CLASS_TOKEN,
            parts.Part(parts.roles(class_position="hidden"), {"hidden": "hidden_size"}),
            (parts.norm("first_norm"), parts.LAYER_NORMS),
        ),
        (
            vision.PLAIN_LAYER,
            parts.Part(
                parts.roles(attn_scale="hidden", mlp_scale="hidden"), {"hidden": "hidden_size"}
            ),
        ),
        parts.projector(qwen_vision.MERGED, "projection_hidden_dim", "text_hidden_size"),
    ),
    defaults={
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "hidden_size": 1024,
        "intermediate_size": None,
        "num_hidden_layers": 23,
        "num_attention_heads": 16,
        "num_channels": 3,
        "patch_size": 20,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "spatial_merge_size": 2,
        "posemb_grid_size": 32,
        "projection_hidden_dim": 4096,
        "projector_bias": False,
    },
    biases={
        "first_norm attn_norm q k v o mlp_norm up down": True,
        "project_up project": "projector_bias",
    },
    renamed={"native_patch_size": "patch_size", "adapter_merge_size": "spatial_merge_size"},
    derive=_mlp_width,
    section="vision_config",
    hf=Spelling(
        rows={
            "model.visual.backbone.embeddings.patch_embedding": stored(
                "patch", "hidden | row col color"
            ),
            "model.visual.backbone.embeddings.position_embedding{|}": "positions",
            "model.visual.backbone.embeddings.class_embedding{|}": "class_token",
            "model.visual.backbone.embeddings.cls_position_embedding{|}": "class_position",
            "model.visual.backbone.ln_pre": "first_norm",
            "model.visual.backbone.layers.{layer}.ln_1": "attn_norm",
            "model.visual.backbone.layers.{layer}.self_attn.q_proj": "q",
            "model.visual.backbone.layers.{layer}.self_attn.k_proj": "k",
            "model.visual.backbone.layers.{layer}.self_attn.v_proj": "v",
            "model.visual.backbone.layers.{layer}.self_attn.out_proj": "o",
            "model.visual.backbone.layers.{layer}.ls_1.gamma{|}": "attn_scale",
            "model.visual.backbone.layers.{layer}.ln_2": "mlp_norm",
            "model.visual.backbone.layers.{layer}.mlp.c_fc": "up",
            "model.visual.backbone.layers.{layer}.mlp.c_proj": "down",
            "model.visual.backbone.layers.{layer}.ls_2.gamma{|}": "mlp_scale",
            "model.visual.proj_in": "project_up",
            "model.visual.proj_out": "project",
        },
        keys={
            **vision.PIXEL_KEYS,
            "vision_config.text_hidden_size": written(lambda facts: facts["text_hidden_size"]),
            "preprocessor.size": written(
                lambda f: dict.fromkeys(
                    ("height", "width"), f["patch_size"] * f["spatial_merge_size"]
                )
            ),
            "preprocessor.image_processor_type": written("Inkling2ImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="inkling2v",
        engine="tools/mtmd/models/inkling2v.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "v.class_position_embd": "class_position",
            "v.blk.{layer}.ls1": "attn_scale",
            "v.blk.{layer}.ls2": "mlp_scale",
            "mm.1": "project_up",
            "mm.2": "project",
        },
        keys={
            **vision.MMPROJ_KEYS,
            "use_gelu": None,  # it always has the exact one
            "use_silu": None,
            "vision.image_size": written(lambda f: f["posemb_grid_size"] * f["patch_size"]),
            "v.position_embd.weight": vision.measured(
                "posemb_grid_size", lambda shape, _: math.isqrt(shape[0])
            ),
            "vision.spatial_merge_size": int_key("spatial_merge_size", required=True),
            "mm.1.weight": vision.dimensions("projection_hidden_dim"),
            "mm.1.bias": vision.present("projector_bias"),
        },
    ),
)

_INKLING2 = Multimodal(
    name="inkling2",
    architecture="Inkling2ForConditionalGeneration",
    releases=("Inkling 2",),
    text="inkling2_text",
    prefixes=(),
    towers=(TOWER,),
    tokens={"image_token_id": "<|unused_200054|>"},
    loaded_as=(
        ("vision_tower.merger.linear_1", "visual.proj_in"),
        ("vision_tower.merger.linear_2", "visual.proj_out"),
        ("vision_tower.", "visual.backbone."),
        ("mlp.fc1", "mlp.c_fc"),
        ("mlp.fc2", "mlp.c_proj"),
    ),
)
WRAPPERS = [
    _INKLING2,
    replace(
        _INKLING2,
        name="inkling2_loop",
        architecture="Inkling2LoopForConditionalGeneration",
        releases=("Inkling 2 Loop",),
        text="inkling2_loop_text",
    ),
]
