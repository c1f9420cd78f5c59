"""Janus: a SigLIP tower and an MLP. llama.cpp does not run the parts that draw images."""

from refold.spellings import (
    INSIDE,
    ConfigKey,
    Family,
    Multimodal,
    Spelling,
    int_key,
    parts,
    shaped,
    vision,
    written,
)

TOWER = Family(
    name="janus_vision_model",
    architecture="JanusVisionModel",
    tower=parts.Tower(
        (parts.PATCHES, parts.patch_positions(), parts.LAYER_NORMS),
        vision.PLAIN_LAYER,
        (parts.FINAL_NORM, parts.projector("hidden_size", "text_hidden_size", "text_hidden_size")),
    ),
    defaults={
        **vision.SIGLIP_DEFAULTS,
        **vision.CLIP_PIXELS,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "hidden_act": "gelu",
        "image_size": 384,
        "attention_bias": True,
        "use_qk_norm": False,
        "depth": 2,  # of the MLP after it
    },
    biases={
        "patch attn_norm o mlp_norm up down final_norm project_up project": True,
        "q k v": "attention_bias",
    },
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
            "model.vision_model.encoder.layers.{layer}.self_attn.projection_layer": "o",
            "model.vision_model.encoder.layers.{layer}.layer_norm2": "mlp_norm",
            "model.vision_model.encoder.layers.{layer}.mlp.fc1": "up",
            "model.vision_model.encoder.layers.{layer}.mlp.fc2": "down",
            "model.vision_model.post_layernorm": "final_norm",
            "model.aligner.fc1": "project_up",
            "model.aligner.hidden_layers.0": "project",
        },
        keys={
            **vision.PIXEL_KEYS,
            "vision_config.hidden_size": int_key("hidden_size", 1024),
            "vision_config.mlp_ratio": ConfigKey(
                "intermediate_size",
                default=4.0,
                encode=lambda facts: facts["intermediate_size"] / facts["hidden_size"],
                decode=lambda ratio, f: {"intermediate_size": int(ratio * f["hidden_size"])},
            ),
            "vision_config.projection_dim": written(lambda facts: facts["text_hidden_size"]),
            "vision_config.num_image_tokens": written(lambda f: parts.patch_count(dict(f))),
            "preprocessor.size": vision.square("height", "width"),
            "preprocessor.image_processor_type": written("JanusImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="janus_pro",
        engine="tools/mtmd/models/siglip.cpp",
        rows=vision.MMPROJ_ROWS | {"mm.0": "project_up", "mm.1": "project"},
        keys={**vision.MMPROJ_KEYS, "v.blk.0.attn_q.bias": vision.present("attention_bias")},
    ),
)

WRAPPERS = [
    Multimodal(
        name="janus",
        architecture="JanusForConditionalGeneration",
        releases=("Janus-Pro",),
        text="llama",
        any_text=True,
        prefixes=INSIDE,
        towers=(TOWER,),
        tokens={"image_token_id": "<image_placeholder>"},
        not_run={
            "vq_config": (
                "vqmodel.",
                "generation_embeddings.",
                "generation_aligner.",
                "generation_head.",
            )
        },
    ),
]
