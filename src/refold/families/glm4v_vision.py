"""The vision towers of GLM-4V and GLM-OCR: Qwen's, with a convolution before a gated merger."""

from dataclasses import replace

from refold.spellings import (
    INSIDE,
    Family,
    Multimodal,
    Spelling,
    float_key,
    join,
    parts,
    qwen_vision,
    shaped,
    vision,
    written,
)


def merger(inner: parts.Size) -> parts.Parts:
    axes: dict[str, parts.Size] = {
        "outputs": "text_hidden_size",
        "hidden": "hidden_size",
        "row": 2,
        "col": 2,
    }
    merge = parts.Part(parts.roles(parts.Trait.FLOAT32, merge="outputs | hidden row col"), axes)
    mix = (
        parts.linear("mix", "text_hidden_size", "text_hidden_size"),
        parts.norm_over("mix_norm", "text_hidden_size"),
    )
    return (
        parts.FINAL_NORM,
        merge,
        mix,
        parts.linear("project_gate", "text_hidden_size", inner),
        parts.projector("text_hidden_size", inner, "text_hidden_size"),
    )


TOWER = Family(
    name="glm4v_vision",
    architecture="Glm4vVisionModel",
    tower=parts.Tower(
        (parts.FRAME_PATCHES, parts.norm("patch_norm"), parts.patch_positions(), parts.RMS_NORMS),
        (
            parts.ATTN_NORM,
            parts.attention(positions=()),
            parts.MLP_NORM,
            parts.mlp("text_hidden_size"),
        ),
        merger("intermediate_size"),
    ),
    defaults={
        "num_attention_heads": 12,
        "num_channels": 3,
        "patch_size": 14,
        "rope_theta": 10000.0,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "num_hidden_layers": 24,
        "hidden_size": 1536,
        "intermediate_size": 13696,
        "image_size": 336,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-05,
    },
    biases={"patch merge mix_norm": True, "q k v": "attention_bias"},
    renamed={
        "depth": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "in_channels": "num_channels",
    },
    section="vision_config",
    hf=Spelling(
        rows={
            **qwen_vision.HF_ROWS,
            "model.visual.blocks.{layer}.mlp.gate_proj": "gate",
            "model.visual.blocks.{layer}.mlp.up_proj": "up",
            "model.visual.blocks.{layer}.mlp.down_proj": "down",
            "model.visual.embeddings.position_embedding": "positions",
            "model.visual.post_conv_layernorm": "patch_norm",
            "model.visual.post_layernorm": "final_norm",
            "model.visual.downsample": shaped("merge", "outputs | hidden | row | col"),
            "model.visual.merger.proj": "mix",
            "model.visual.merger.post_projection_norm": "mix_norm",
            "model.visual.merger.gate_proj": "project_gate",
            "model.visual.merger.up_proj": "project_up",
            "model.visual.merger.down_proj": "project",
        },
        keys={
            **qwen_vision.HF_KEYS,
            "vision_config.out_hidden_size": written(lambda facts: facts["text_hidden_size"]),
            "preprocessor.image_processor_type": written("Glm4vImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="glm4v",
        engine="tools/mtmd/models/glm4v.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "v.patch_embd.weight.1{|}": shaped("next_patch", "hidden | color | row | col"),
            "v.blk.{layer}.attn_qkv": join("q k v"),
            "v.norm_embd": "patch_norm",
            "mm.patch_merger": shaped("merge", "outputs | hidden | row | col"),
            "mm.model.fc": "mix",
            "mm.post_norm": "mix_norm",
            "mm.gate": "project_gate",
            "mm.up": "project_up",
            "mm.down": "project",
        },
        keys={
            **qwen_vision.MMPROJ_KEYS,
            "vision.attention.layer_norm_epsilon": float_key("rms_norm_eps"),
            "v.blk.0.attn_qkv.bias": vision.present("attention_bias"),
            "mm.up.weight": vision.dimensions("intermediate_size"),
        },
    ),
)

_OCR_TOWER = Family(
    name="glm4v_vision",
    architecture="GlmOcrVisionModel",
    tower=parts.Tower(
        (parts.FRAME_PATCHES, parts.RMS_NORMS),
        (
            parts.ATTN_NORM,
            parts.attention(qk_norm="shared", positions=()),
            parts.MLP_NORM,
            parts.mlp(),
        ),
        merger(lambda facts: facts["text_hidden_size"] * facts["num_channels"]),
    ),
    defaults={
        "num_attention_heads": 16,
        "num_channels": 3,
        "patch_size": 14,
        "rope_theta": 10000.0,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "image_size": 336,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-05,
        "attention_bias": True,
    },
    biases={"patch merge mix_norm": True, "q k v o gate up down": "attention_bias"},
    renamed={
        "depth": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "in_channels": "num_channels",
    },
    section="vision_config",
    hf=Spelling(
        rows={
            **qwen_vision.HF_ROWS,
            "model.visual.blocks.{layer}.mlp.gate_proj": "gate",
            "model.visual.blocks.{layer}.mlp.up_proj": "up",
            "model.visual.blocks.{layer}.mlp.down_proj": "down",
            "model.visual.blocks.{layer}.attn.q_norm": "q_norm",
            "model.visual.blocks.{layer}.attn.k_norm": "k_norm",
            "model.visual.post_layernorm": "final_norm",
            "model.visual.downsample": shaped("merge", "outputs | hidden | row | col"),
            "model.visual.merger.proj": "mix",
            "model.visual.merger.post_projection_norm": "mix_norm",
            "model.visual.merger.gate_proj": "project_gate",
            "model.visual.merger.up_proj": "project_up",
            "model.visual.merger.down_proj": "project",
        },
        keys={
            **qwen_vision.HF_KEYS,
            "vision_config.out_hidden_size": written(lambda facts: facts["text_hidden_size"]),
            "preprocessor.image_processor_type": written("Glm4vImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="glm4v",
        engine="tools/mtmd/models/glm4v.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "v.patch_embd.weight.1{|}": shaped("next_patch", "hidden | color | row | col"),
            "v.blk.{layer}.attn_qkv": join("q k v"),
            "mm.patch_merger": shaped("merge", "outputs | hidden | row | col"),
            "mm.model.fc": "mix",
            "mm.post_norm": "mix_norm",
            "mm.gate": "project_gate",
            "mm.up": "project_up",
            "mm.down": "project",
        },
        keys={
            **qwen_vision.MMPROJ_KEYS,
            "vision.attention.layer_norm_epsilon": float_key("rms_norm_eps"),
            "v.blk.0.attn_qkv.bias": vision.present("attention_bias"),
        },
    ),
)

WRAPPERS = [
    Multimodal(
        name="glm4v",
        architecture="Glm4vForConditionalGeneration",
        releases=("GLM-4.1V",),
        text="glm4v_text",
        prefixes=INSIDE,
        towers=(TOWER,),
        tokens={
            "image_token_id": "<|image|>",
            "video_token_id": "<|video|>",
            "image_start_token_id": "<|begin_of_image|>",
            "video_start_token_id": "<|begin_of_video|>",
            "image_end_token_id": "<|end_of_image|>",
            "video_end_token_id": "<|end_of_video|>",
        },
    ),
    Multimodal(
        name="glm4v_moe",
        architecture="Glm4vMoeForConditionalGeneration",
        releases=("GLM-4.5V",),
        text="glm4v_moe_text",
        prefixes=INSIDE,
        towers=(replace(TOWER, name="glm4v_moe_vision"),),
        tokens={
            "image_token_id": "<|image|>",
            "video_token_id": "<|video|>",
            "image_start_token_id": "<|begin_of_image|>",
            "video_start_token_id": "<|begin_of_video|>",
            "image_end_token_id": "<|end_of_image|>",
            "video_end_token_id": "<|end_of_video|>",
        },
    ),
    Multimodal(
        name="glm_ocr",
        architecture="GlmOcrForConditionalGeneration",
        releases=("GLM-OCR",),
        text="glm_ocr_text",
        prefixes=INSIDE,
        towers=(replace(_OCR_TOWER, name="glm_ocr_vision"),),
        tokens={
            "image_token_id": "<|image|>",
            "video_token_id": "<|video|>",
            "image_start_token_id": "<|begin_of_image|>",
            "video_start_token_id": "<|begin_of_video|>",
            "image_end_token_id": "<|end_of_image|>",
            "video_end_token_id": "<|end_of_video|>",
        },
    ),
]
