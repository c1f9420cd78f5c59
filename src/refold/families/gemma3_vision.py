"""Gemma 3's SigLIP tower, and the projector that pools its patches."""

import math

from refold.families.gemma3 import GEMMA3
from refold.spellings import (
    OUTSIDE,
    ConfigKey,
    Family,
    Multimodal,
    Spelling,
    float_key,
    int_key,
    mlx,
    ollama,
    parts,
    plus,
    qwen_vision,
    shaped,
    stored,
    transposed,
    vision,
    written,
)

_POOLING = ConfigKey(
    "mm_tokens_per_image",
    int,
    4,
    encode=lambda facts: math.isqrt(parts.patch_count(dict(facts)) // facts["mm_tokens_per_image"]),
    decode=lambda side, facts: {"mm_tokens_per_image": parts.patch_count(dict(facts)) // side**2},
)

TOWER = Family(
    name="siglip_vision_model",
    architecture="SiglipVisionModel",
    tower=parts.Tower(
        (parts.PATCHES, parts.patch_positions(), parts.LAYER_NORMS),
        vision.PLAIN_LAYER,
        (
            parts.FINAL_NORM,
            parts.norm("project_norm"),
            parts.linear("project", "hidden_size", "text_hidden_size", parts.Trait.FLOAT32),
        ),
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
        "image_size": 224,
        "mm_tokens_per_image": 256,
    },
    biases={"patch attn_norm q k v o mlp_norm up down final_norm": True},
    section="vision_config",
    hf=Spelling(
        rows={
            "vision_tower.vision_model.embeddings.patch_embedding": shaped(
                "patch", "hidden | color | row | col"
            ),
            "vision_tower.vision_model.embeddings.position_embedding": "positions",
            "vision_tower.vision_model.encoder.layers.{layer}.layer_norm1": "attn_norm",
            "vision_tower.vision_model.encoder.layers.{layer}.self_attn.q_proj": "q",
            "vision_tower.vision_model.encoder.layers.{layer}.self_attn.k_proj": "k",
            "vision_tower.vision_model.encoder.layers.{layer}.self_attn.v_proj": "v",
            "vision_tower.vision_model.encoder.layers.{layer}.self_attn.out_proj": "o",
            "vision_tower.vision_model.encoder.layers.{layer}.layer_norm2": "mlp_norm",
            "vision_tower.vision_model.encoder.layers.{layer}.mlp.fc1": "up",
            "vision_tower.vision_model.encoder.layers.{layer}.mlp.fc2": "down",
            "vision_tower.vision_model.post_layernorm": "final_norm",
            "multi_modal_projector.mm_soft_emb_norm": "project_norm",
            "multi_modal_projector.mm_input_projection_weight{|}": transposed("project"),
        },
        unused={"vision_tower.head.": {"vision_config.vision_use_head": False}},
        keys={
            **vision.PIXEL_KEYS,
            "mm_tokens_per_image": "mm_tokens_per_image",
            "preprocessor.size": vision.square("height", "width"),
            "preprocessor.image_seq_length": vision.repeated("mm_tokens_per_image"),
            "preprocessor.image_processor_type": written("Gemma3ImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="gemma3",
        engine="tools/mtmd/models/siglip.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "mm.soft_emb_norm": plus("project_norm", 1.0),
            "mm.input_projection": transposed("project"),
        },
        older=(vision.SWAPPED_MLP,),
        keys={
            **qwen_vision.MMPROJ_KEYS,
            **vision.MMPROJ_KEYS,
            "vision.projector.scale_factor": _POOLING,
        },
        assumes=vision.OBLONG_MLP,
    ),
    mlx=Spelling(
        engine="mlx_vlm/models/gemma3/vision.py",
        rows={
            "vision_tower.vision_model.embeddings.patch_embedding": stored(
                "patch", "hidden | row | col | color"
            ),
            "vision_tower.vision_model.embeddings.position_embedding": "positions",
            "vision_tower.vision_model.encoder.layers.{layer}.layer_norm1": "attn_norm",
            "vision_tower.vision_model.encoder.layers.{layer}.self_attn.q_proj": "q",
            "vision_tower.vision_model.encoder.layers.{layer}.self_attn.k_proj": "k",
            "vision_tower.vision_model.encoder.layers.{layer}.self_attn.v_proj": "v",
            "vision_tower.vision_model.encoder.layers.{layer}.self_attn.out_proj": "o",
            "vision_tower.vision_model.encoder.layers.{layer}.layer_norm2": "mlp_norm",
            "vision_tower.vision_model.encoder.layers.{layer}.mlp.fc1": "up",
            "vision_tower.vision_model.encoder.layers.{layer}.mlp.fc2": "down",
            "vision_tower.vision_model.post_layernorm": "final_norm",
            "multi_modal_projector.mm_soft_emb_norm": "project_norm",
            "multi_modal_projector.mm_input_projection_weight{|}": transposed("project"),
        },
        keys={
            "vision_config.model_type": written("siglip_vision_model"),
            "text_config.mm_tokens_per_image": "mm_tokens_per_image",
        },
        assumes={"hidden_act": vision.TANH_GELU},
    ),
    ollama=Spelling(
        engine="convert/convert_gemma3.go",
        rows={
            "v.patch_embedding": shaped("patch", "hidden | color | row | col"),
            "v.position_embedding": "positions",
            "v.blk.{layer}.layer_norm1": "attn_norm",
            "v.blk.{layer}.attn_q": "q",
            "v.blk.{layer}.attn_k": "k",
            "v.blk.{layer}.attn_v": "v",
            "v.blk.{layer}.attn_output": "o",
            "v.blk.{layer}.layer_norm2": "mlp_norm",
            "v.blk.{layer}.mlp.fc1": "up",
            "v.blk.{layer}.mlp.fc2": "down",
            "v.post_layernorm": "final_norm",
            "mm.mm_soft_emb_norm": plus("project_norm", 1.0),
            "mm.mm_input_projection": transposed("project"),
        },
        keys={
            **ollama.TOWER_KEYS,
            "vision.feed_forward_length": int_key("intermediate_size", required=True),
            "vision.image_size": int_key("image_size", required=True),
            "vision.attention.layer_norm_epsilon": float_key("layer_norm_eps"),
            "mm.tokens_per_image": int_key("mm_tokens_per_image"),
        },
    ),
    megatron=Spelling(
        engine="Megatron-Bridge, models/gemma_vl/modeling_gemma3_vl.py",
        rows={
            "vision_tower.embeddings.patch_embedding": shaped(
                "patch", "hidden | color | row | col"
            ),
            "vision_tower.embeddings.position_embedding": "positions",
            "vision_tower.encoder.layers.{layer}.layer_norm1": "attn_norm",
            "vision_tower.encoder.layers.{layer}.self_attn.q_proj": "q",
            "vision_tower.encoder.layers.{layer}.self_attn.k_proj": "k",
            "vision_tower.encoder.layers.{layer}.self_attn.v_proj": "v",
            "vision_tower.encoder.layers.{layer}.self_attn.out_proj": "o",
            "vision_tower.encoder.layers.{layer}.layer_norm2": "mlp_norm",
            "vision_tower.encoder.layers.{layer}.mlp.fc1": "up",
            "vision_tower.encoder.layers.{layer}.mlp.fc2": "down",
            "vision_tower.post_layernorm": "final_norm",
            "multi_modal_projector.mm_soft_embed_norm": "project_norm",
            "multi_modal_projector.proj": "project",
        },
    ),
)

WRAPPERS = [
    Multimodal(
        name="gemma3",
        architecture="Gemma3ForConditionalGeneration",
        releases=("Gemma 3", "MedGemma"),
        text="gemma3_text",
        prefixes=OUTSIDE,
        released_widths=(1152,),
        towers=(TOWER,),
        tokens={
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
            "image_token_index": "<image_soft_token>",
        },
        mlx={
            GEMMA3.name: mlx.in_vlm(
                GEMMA3,
                "mlx_vlm/models/gemma3/language.py",
                keys={"rope_global_base_freq": "rope_theta"},
                head="copied",
                # mlx-lm looks for it at the top.
                respell=lambda config, facts: config | {"vocab_size": facts["vocab_size"]},
            )
        },
    ),
]
