"""InternVL, in transformers' form and in that of its own code: InternViT, and an MLP on squares."""

from dataclasses import replace
from typing import Any

from refold.spellings import (
    ABSENT,
    OUTSIDE,
    Config,
    ConfigKey,
    Facts,
    Family,
    Multimodal,
    OwnCode,
    Spelling,
    bool_key,
    int_key,
    join,
    parts,
    shaped,
    vision,
    written,
    wrong_if,
    wrong_in_older_builds,
)


def _merged_size(facts: Config) -> int:
    return int(facts["hidden_size"] * round(1 / facts["downsample_ratio"]) ** 2)


def _side(fact: str) -> ConfigKey:
    """Return the key for a size that may be a pair."""

    def decode(stated: Any, _: Facts) -> Config:
        return {fact: stated[0] if isinstance(stated, list) and len({*stated}) == 1 else stated}

    return ConfigKey(fact, decode=decode)


def _norm_type(_: object, facts: Facts) -> Config:
    """Return the kind of norms, which llama.cpp tells by the sizes of InternViT-6B."""
    is_large = (facts["hidden_size"], facts["num_hidden_layers"]) == (3200, 45)
    return {"norm_type": "rms_norm" if is_large else "layer_norm"}


_TOKEN_COUNT = written(lambda f: round(parts.patch_count(dict(f)) * f["downsample_ratio"] ** 2))
_TOWER = parts.Tower(
    (
        parts.PATCHES,
        parts.CLASS_TOKEN,
        parts.patch_positions(lambda facts: parts.patch_count(facts) + 1),
        parts.LAYER_NORMS,
    ),
    (
        (parts.ATTN_NORM, parts.attention(qk_norm="all heads", positions=())),
        (parts.MLP_NORM, parts.mlp(gated=False)),
        parts.Part(
            parts.roles(attn_scale="hidden", mlp_scale="hidden"),
            {"hidden": "hidden_size"},
            ("norm_type",),
        ),
    ),
    (
        parts.norm_over("project_norm", _merged_size),
        parts.projector(_merged_size, "text_hidden_size", "text_hidden_size"),
    ),
)
_GGUF = Spelling(
    name="internvl",
    engine="tools/mtmd/models/internvl.cpp",
    rows=vision.MMPROJ_ROWS
    | {
        "v.class_embd{|}": shaped("class_token", "1 | 1 | hidden"),
        "v.position_embd": shaped("positions", "1 | position | hidden"),
        "v.blk.{layer}.ls1": "attn_scale",
        "v.blk.{layer}.ls2": "mlp_scale",
        "mm.model.mlp.0": "project_norm",
        "mm.model.mlp.1": "project_up",
        "mm.model.mlp.3": "project",
    },
    keys={
        **vision.MMPROJ_KEYS,
        "vision.projector.scale_factor": ConfigKey(
            "downsample_ratio",
            int,
            required=True,
            encode=lambda facts: round(1 / facts["downsample_ratio"]),
            decode=lambda side, _: {"downsample_ratio": 1 / side},
        ),
        "vision.preproc_min_tiles": int_key("min_patches", 1),
        "vision.preproc_max_tiles": int_key("max_patches", 12),
        "v.blk.0.attn_q.bias": vision.present("attention_bias"),
        "v.blk.0.attn_q_norm.weight": vision.present("use_qk_norm"),
        "v.blk.0.ln1.weight": ConfigKey(encode=lambda _: ABSENT, decode=_norm_type),
    },
    assumes={
        "use_qk_norm": wrong_if(
            lambda facts: facts["use_qk_norm"] and facts["norm_type"] != "rms_norm",
            "would centre q and k in their norms, as this tower's other norms do",
        ),
        "class_token": wrong_in_older_builds(
            lambda _: True,
            "needs a newer build than 9222, which puts the class token after the patches",
        ),
    },
)

TOWER = Family(
    name="internvl_vision",
    architecture="InternVLVisionModel",
    tower=_TOWER,
    defaults={
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_channels": 3,
        "patch_size": 14,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-06,
        "image_size": 448,
        "norm_type": "layer_norm",
        "downsample_ratio": 0.5,
        "projector_hidden_act": "gelu",
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "default",
        "ps_version": "v2",  # the first transposes the image's tokens
        "min_patches": 1,
        "max_patches": 12,
    },
    biases={
        "patch o up down project_norm project_up project": True,
        "q k v": "attention_bias",
        "attn_norm mlp_norm": "centres",
    },
    optional={"q_norm k_norm": "use_qk_norm"},
    derive=lambda facts: {"centres": facts["norm_type"] == "layer_norm"},
    section="vision_config",
    hf=Spelling(
        rows={
            "vision_tower.embeddings.cls_token{|}": shaped("class_token", "1 | 1 | hidden"),
            "vision_tower.embeddings.position_embeddings{|}": shaped(
                "positions", "1 | position | hidden"
            ),
            "vision_tower.embeddings.patch_embeddings.projection": shaped(
                "patch", "hidden | color | row | col"
            ),
            "vision_tower.encoder.layer.{layer}.layernorm_before": "attn_norm",
            "vision_tower.encoder.layer.{layer}.attention.q_proj": "q",
            "vision_tower.encoder.layer.{layer}.attention.k_proj": "k",
            "vision_tower.encoder.layer.{layer}.attention.v_proj": "v",
            "vision_tower.encoder.layer.{layer}.attention.q_norm": "q_norm",
            "vision_tower.encoder.layer.{layer}.attention.k_norm": "k_norm",
            "vision_tower.encoder.layer.{layer}.attention.projection_layer": "o",
            "vision_tower.encoder.layer.{layer}.lambda_1{|}": "attn_scale",
            "vision_tower.encoder.layer.{layer}.layernorm_after": "mlp_norm",
            "vision_tower.encoder.layer.{layer}.mlp.fc1": "up",
            "vision_tower.encoder.layer.{layer}.mlp.fc2": "down",
            "vision_tower.encoder.layer.{layer}.lambda_2{|}": "mlp_scale",
            "multi_modal_projector.layer_norm": "project_norm",
            "multi_modal_projector.linear_1": "project_up",
            "multi_modal_projector.linear_2": "project",
        },
        keys={
            **vision.PIXEL_KEYS,
            "vision_config.image_size": _side("image_size"),
            "vision_config.patch_size": _side("patch_size"),
            "downsample_ratio": "downsample_ratio",
            "projector_hidden_act": "projector_hidden_act",
            "vision_feature_layer": "vision_feature_layer",
            "vision_feature_select_strategy": "vision_feature_select_strategy",
            "image_seq_length": _TOKEN_COUNT,
            "preprocessor.min_patches": "min_patches",
            "preprocessor.max_patches": "max_patches",
            "preprocessor.size": vision.square("height", "width"),
            "preprocessor.image_processor_type": written("GotOcr2ImageProcessor"),
            "processor.image_seq_length": _TOKEN_COUNT,
        },
    ),
    gguf=_GGUF,
)

OWN_TOWER = replace(
    TOWER,
    name="intern_vit_6b",
    architecture="InternVisionModel",
    defaults={**TOWER.defaults, "norm_type": "rms_norm"},
    hf=Spelling(
        engine="modeling_intern_vit.py",
        rows={
            "vision_model.embeddings.class_embedding{|}": shaped("class_token", "1 | 1 | hidden"),
            "vision_model.embeddings.position_embedding{|}": shaped(
                "positions", "1 | position | hidden"
            ),
            "vision_model.embeddings.patch_embedding": shaped(
                "patch", "hidden | color | row | col"
            ),
            "vision_model.encoder.layers.{layer}.norm1": "attn_norm",
            "vision_model.encoder.layers.{layer}.attn.qkv": join("q k v"),
            "vision_model.encoder.layers.{layer}.attn.q_norm": "q_norm",
            "vision_model.encoder.layers.{layer}.attn.k_norm": "k_norm",
            "vision_model.encoder.layers.{layer}.attn.proj": "o",
            "vision_model.encoder.layers.{layer}.ls1{|}": "attn_scale",
            "vision_model.encoder.layers.{layer}.norm2": "mlp_norm",
            "vision_model.encoder.layers.{layer}.mlp.fc1": "up",
            "vision_model.encoder.layers.{layer}.mlp.fc2": "down",
            "vision_model.encoder.layers.{layer}.ls2{|}": "mlp_scale",
            "mlp1.0": "project_norm",
            "mlp1.1": "project_up",
            "mlp1.3": "project",
        },
        keys={
            **vision.PIXEL_KEYS,
            "vision_config.qkv_bias": bool_key("attention_bias", False),
            "vision_config.qk_normalization": bool_key("use_qk_norm", True),
            "downsample_ratio": "downsample_ratio",
            "select_layer": "vision_feature_layer",
            "ps_version": ConfigKey("ps_version", default="v1"),
            "min_dynamic_patch": "min_patches",
            "max_dynamic_patch": "max_patches",
        },
    ),
)

WRAPPERS = [
    Multimodal(
        name="internvl",
        architecture="InternVLForConditionalGeneration",
        releases=("InternVL's `-hf` releases",),
        text="qwen2",
        any_text=True,
        prefixes=OUTSIDE,
        towers=(TOWER,),
        tokens={"image_token_id": "<IMG_CONTEXT>"},
    ),
    Multimodal(
        name="internvl_chat",
        architecture="InternVLChatModel",
        releases=("InternVL2", "InternVL3", "InternVL3.5"),
        own_code=OwnCode(kin="internvl"),
        text="qwen2",
        any_text=True,
        text_key="llm_config",
        prefixes=OUTSIDE,
        towers=(OWN_TOWER,),
    ),
]
