"""Idefics 3 and SmolVLM: a SigLIP tower, whose patches are projected in squares."""

from dataclasses import replace

from refold.families.llama import LLAMA
from refold.spellings import (
    INSIDE_AS_TEXT,
    Family,
    Multimodal,
    Spelling,
    int_key,
    mlx,
    parts,
    qwen_vision,
    shaped,
    stored,
    vision,
    written,
)

TOWER = Family(
    name="idefics3_vision",
    architecture="Idefics3VisionTransformer",
    tower=parts.Tower(
        (parts.PATCHES, parts.patch_positions(), parts.LAYER_NORMS),
        vision.PLAIN_LAYER,
        (
            parts.FINAL_NORM,
            parts.linear("project", parts.merged("scale_factor"), "text_hidden_size"),
        ),
    ),
    defaults={
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "num_channels": 3,
        "patch_size": 32,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-06,
        "image_size": 224,
        "scale_factor": 2,
        # An image is cut into tiles once it has this edge.
        "longest_edge": 1456,
    },
    biases={"patch attn_norm q k v o mlp_norm up down final_norm": True},
    section="vision_config",
    hf=Spelling(
        rows={
            "model.vision_model.embeddings.patch_embedding": shaped(
                "patch", "hidden | color | row | col"
            ),
            "model.vision_model.embeddings.position_embedding": "positions",
            "model.vision_model.encoder.layers.{layer}.layer_norm1": "attn_norm",
            "model.vision_model.encoder.layers.{layer}.self_attn.q_proj": "q",
            "model.vision_model.encoder.layers.{layer}.self_attn.k_proj": "k",
            "model.vision_model.encoder.layers.{layer}.self_attn.v_proj": "v",
            "model.vision_model.encoder.layers.{layer}.self_attn.out_proj": "o",
            "model.vision_model.encoder.layers.{layer}.layer_norm2": "mlp_norm",
            "model.vision_model.encoder.layers.{layer}.mlp.fc1": "up",
            "model.vision_model.encoder.layers.{layer}.mlp.fc2": "down",
            "model.vision_model.post_layernorm": "final_norm",
            "model.connector.modality_projection.proj": "project",
        },
        keys={
            **vision.PIXEL_KEYS,
            "scale_factor": "scale_factor",
            "preprocessor.size.longest_edge": "longest_edge",
            "preprocessor.max_image_size": vision.square("longest_edge"),
            "processor.image_seq_len": written(
                lambda f: parts.patch_count(dict(f)) // f["scale_factor"] ** 2
            ),
        },
    ),
    gguf=Spelling(
        name="idefics3",
        engine="tools/mtmd/models/siglip.cpp",
        rows=vision.MMPROJ_ROWS | {"mm.model.fc": "project"},
        older=(vision.SWAPPED_MLP,),
        keys={
            **qwen_vision.MMPROJ_KEYS,
            **vision.MMPROJ_KEYS,
            "vision.projector.scale_factor": int_key("scale_factor", required=True),
            "vision.preproc_image_size": int_key("longest_edge"),
        },
        assumes=vision.OBLONG_MLP,
    ),
    mlx=Spelling(
        engine="mlx_vlm/models/idefics3/vision.py",
        rows={
            "vision_model.embeddings.patch_embedding": stored(
                "patch", "hidden | row | col | color"
            ),
            "vision_model.embeddings.position_embedding": "positions",
            "vision_model.encoder.layers.{layer}.layer_norm1": "attn_norm",
            "vision_model.encoder.layers.{layer}.self_attn.q_proj": "q",
            "vision_model.encoder.layers.{layer}.self_attn.k_proj": "k",
            "vision_model.encoder.layers.{layer}.self_attn.v_proj": "v",
            "vision_model.encoder.layers.{layer}.self_attn.out_proj": "o",
            "vision_model.encoder.layers.{layer}.layer_norm2": "mlp_norm",
            "vision_model.encoder.layers.{layer}.mlp.fc1": "up",
            "vision_model.encoder.layers.{layer}.mlp.fc2": "down",
            "vision_model.post_layernorm": "final_norm",
            "connector.modality_projection.proj": "project",
        },
        keys={"vision_config.model_type": written("idefics3_vision")},
        assumes={"hidden_act": vision.TANH_GELU},
    ),
)

_MLX_LLAMA = mlx.in_vlm(
    LLAMA,
    "mlx_vlm/models/idefics3/language.py",
    prefixes=(("lm_head.", "language_model.lm_head."), ("model.", "language_model.")),
    assumes={**mlx.EVEN_HEADS, "attention_bias": False, "mlp_bias": False},
    head="stored",
    rope_scalings=(),
)

WRAPPERS = [
    Multimodal(
        name="idefics3",
        architecture="Idefics3ForConditionalGeneration",
        releases=("Idefics 3", "SmolVLM"),
        text="llama",
        any_text=True,
        prefixes=INSIDE_AS_TEXT,
        towers=(TOWER,),
        tokens={"image_token_id": "<image>"},
        keys={
            "preprocessor.image_processor_type": written("Idefics3ImageProcessor"),
        },
        mlx={LLAMA.name: _MLX_LLAMA},
    ),
    Multimodal(
        name="smolvlm",
        architecture="SmolVLMForConditionalGeneration",
        releases=("SmolVLM2",),
        text="llama",
        any_text=True,
        prefixes=INSIDE_AS_TEXT,
        towers=(replace(TOWER, name="smolvlm_vision"),),
        tokens={"image_token_id": "<image>"},
        keys={
            "preprocessor.image_processor_type": written("SmolVLMImageProcessor"),
        },
        mlx={LLAMA.name: _MLX_LLAMA},
    ),
]
