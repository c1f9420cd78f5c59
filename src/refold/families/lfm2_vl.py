"""LFM2-VL: a SigLIP 2 tower, whose patches go through an MLP in squares."""

from refold.spellings import (
    INSIDE,
    Family,
    Multimodal,
    Spelling,
    int_key,
    order,
    parts,
    qwen_vision,
    vision,
    written,
)

_LAST = (
    parts.When(
        "projector_use_layernorm",
        parts.norm_over("project_norm", parts.merged("downsample_factor")),
    ),
    parts.projector(parts.merged("downsample_factor"), "projector_hidden_size", "text_hidden_size"),
)

TOWER = Family(
    name="siglip2_vision_model",
    architecture="Siglip2VisionModel",
    tower=parts.Tower(
        (parts.PATCHES, parts.patch_positions("num_patches"), parts.LAYER_NORMS),
        vision.PLAIN_LAYER,
        (parts.FINAL_NORM, _LAST),
    ),
    defaults={
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "num_channels": 3,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-06,
        "downsample_factor": 2,
        "projector_hidden_size": 2560,
        "projector_bias": True,
        "projector_use_layernorm": True,
        "projector_hidden_act": "gelu",
        "num_patches": 256,
    },
    biases={
        "patch attn_norm q k v o mlp_norm up down final_norm project_norm": True,
        "project_up project": "projector_bias",
    },
    section="vision_config",
    hf=Spelling(
        rows={
            "model.vision_tower.vision_model.embeddings.patch_embedding": order(
                "patch", "row col color"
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
            "model.multi_modal_projector.layer_norm": "project_norm",
            "model.multi_modal_projector.linear_1": "project_up",
            "model.multi_modal_projector.linear_2": "project",
        },
        unused={"vision_tower.head.": {"vision_config.vision_use_head": False}},
        keys={
            **vision.PIXEL_KEYS,
            "downsample_factor": "downsample_factor",
            "projector_hidden_size": "projector_hidden_size",
            "projector_bias": "projector_bias",
            "projector_use_layernorm": "projector_use_layernorm",
            "projector_hidden_act": "projector_hidden_act",
            "preprocessor.downsample_factor": vision.repeated("downsample_factor"),
            "preprocessor.encoder_patch_size": vision.repeated("patch_size"),
            "preprocessor.image_processor_type": written("Lfm2VlImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="lfm2",
        engine="tools/mtmd/models/siglip.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "mm.input_norm": "project_norm",
            "mm.1": "project_up",
            "mm.2": "project",
        },
        keys={
            **qwen_vision.MMPROJ_KEYS,
            **vision.MMPROJ_KEYS,
            "vision.projector.scale_factor": int_key("downsample_factor", required=True),
            "v.position_embd.weight": vision.dimensions("num_patches"),
            "mm.1.weight": vision.dimensions("projector_hidden_size"),
            "mm.input_norm.weight": vision.present("projector_use_layernorm"),
            "vision.image_size": written(256),
        },
    ),
)

WRAPPERS = [
    Multimodal(
        name="lfm2_vl",
        architecture="Lfm2VlForConditionalGeneration",
        releases=("LFM2-VL",),
        text="lfm2",
        any_text=True,
        prefixes=INSIDE,
        towers=(TOWER,),
        tokens={"image_token_id": "<image>"},
    ),
]
