"""Command A Vision: a SigLIP tower, whose patches go through a gated MLP in squares."""

from refold.spellings import (
    INSIDE,
    Config,
    Family,
    Multimodal,
    Spelling,
    int_key,
    join,
    parts,
    shaped,
    vision,
    written,
)

_MERGED = parts.merged("downsample_factor")


def _inner(facts: Config) -> int:
    return int(facts["alignment_intermediate_size"] // 2)


TOWER = Family(
    name="siglip_vision_model",
    architecture="SiglipVisionModel",
    tower=parts.Tower(
        (parts.PATCHES, parts.patch_positions(), parts.LAYER_NORMS),
        vision.PLAIN_LAYER,
        (
            parts.FINAL_NORM,
            parts.linear("project_gate", _MERGED, _inner),
            parts.projector(_MERGED, _inner, "text_hidden_size"),
        ),
    ),
    defaults={
        **vision.SIGLIP_DEFAULTS,
        **vision.CLIP_PIXELS,
        "downsample_factor": 2,
        "alignment_intermediate_size": 36864,
        "max_patches": 12,
    },
    biases={f"{vision.SIGLIP_BIASES} project_gate project_up project": True},
    section="vision_config",
    hf=Spelling(
        rows={
            "model.vision_tower.vision_model.embeddings.patch_embedding": shaped(
                "patch", "hidden | color | row | col"
            ),
            "model.vision_tower.vision_model.embeddings.position_embedding": "positions",
            "model.vision_tower.vision_model.encoder.layers.{layer}.layer_norm1": "attn_norm",
            "model.vision_tower.vision_model.encoder.layers.{layer}.self_attn.q_proj": "q",
            "model.vision_tower.vision_model.encoder.layers.{layer}.self_attn.k_proj": "k",
            "model.vision_tower.vision_model.encoder.layers.{layer}.self_attn.v_proj": "v",
            "model.vision_tower.vision_model.encoder.layers.{layer}.self_attn.out_proj": "o",
            "model.vision_tower.vision_model.encoder.layers.{layer}.layer_norm2": "mlp_norm",
            "model.vision_tower.vision_model.encoder.layers.{layer}.mlp.fc1": "up",
            "model.vision_tower.vision_model.encoder.layers.{layer}.mlp.fc2": "down",
            "model.vision_tower.vision_model.post_layernorm": "final_norm",
            "model.multi_modal_projector.linear_1": join("project_up project_gate"),
            "model.multi_modal_projector.linear_2": "project",
        },
        unused={"vision_tower.head.": {"vision_config.vision_use_head": False}},
        keys={
            **vision.PIXEL_KEYS,
            "downsample_factor": "downsample_factor",
            "alignment_intermediate_size": "alignment_intermediate_size",
            "preprocessor.max_patches": "max_patches",
            "preprocessor.size": vision.square("height", "width"),
            "preprocessor.patch_size": written(
                lambda f: f["image_size"] // f["patch_size"] // f["downsample_factor"]
            ),
            "preprocessor.image_processor_type": written("Cohere2VisionImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="cohere2v",
        engine="tools/mtmd/models/siglip.cpp",
        rows=vision.MMPROJ_ROWS | {"mm.1": join("project_up project_gate"), "mm.2": "project"},
        keys={
            **vision.MMPROJ_KEYS,
            "vision.projector.scale_factor": int_key("downsample_factor", required=True),
            "vision.preproc_max_tiles": int_key("max_patches", required=True),
            "mm.1.weight": vision.dimensions("alignment_intermediate_size"),
        },
    ),
)

WRAPPERS = [
    Multimodal(
        name="cohere2_vision",
        architecture="Cohere2VisionForConditionalGeneration",
        releases=("Command A Vision",),
        text="cohere2",
        any_text=True,
        prefixes=INSIDE,
        towers=(TOWER,),
        tokens={"image_token_id": "<|IMG_PATCH|>"},
    ),
]
