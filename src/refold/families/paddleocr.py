"""PaddleOCR-VL: a Llama with rotary sections, and a SigLIP tower with rotary positions."""

from refold.families.llama import LLAMA
from refold.spellings import (
    Alone,
    ConfigKey,
    Family,
    Multimodal,
    Spelling,
    gguf,
    hf,
    int_key,
    parts,
    qwen_vision,
    shaped,
    vision,
    with_sections,
    written,
)

PADDLEOCR = Family(
    name="paddleocr_vl_text",
    architecture="PaddleOCRTextModel",
    releases=("PaddleOCR-VL",),
    tower=parts.decoder(parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.mlp()),
    defaults={
        "vocab_size": 103424,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 18,
        "num_attention_heads": 16,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "rope_theta": 500000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "use_bias": False,
    },
    derive=lambda facts: with_sections(facts, 16, 24, 24),
    alone=Alone(LLAMA),
    hf=Spelling(engine="models/paddleocr_vl", rows=hf.DECODER),
    gguf=Spelling(
        name="paddleocr",
        engine="src/models/paddleocr.cpp",
        rows=gguf.DECODER,
        keys={"rope.dimension_sections": gguf.rope_sections(interleaved=False)},
    ),
)

TOWER = Family(
    name="paddleocr_vl_vision",
    architecture="PaddleOCRVisionModel",
    tower=parts.Tower(
        (parts.PATCHES, parts.patch_positions(), parts.LAYER_NORMS),
        vision.PLAIN_LAYER,
        (parts.FINAL_NORM, parts.norm("merge_norm"), qwen_vision.MERGER),
    ),
    defaults={
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_channels": 3,
        "patch_size": 14,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-06,
        "image_size": 384,
        "spatial_merge_size": 2,
        "rope_theta": 10000.0,
        "min_pixels": 147456,
        "max_pixels": 2359296,
    },
    biases={
        "patch attn_norm q k v o mlp_norm up down final_norm merge_norm": True,
        "project_up project": True,
    },
    section="vision_config",
    hf=Spelling(
        rows={
            "visual.vision_model.embeddings.patch_embedding": shaped(
                "patch", "hidden | color | row | col"
            ),
            "visual.vision_model.embeddings.position_embedding": "positions",
            "visual.vision_model.encoder.layers.{layer}.layer_norm1": "attn_norm",
            "visual.vision_model.encoder.layers.{layer}.self_attn.q_proj": "q",
            "visual.vision_model.encoder.layers.{layer}.self_attn.k_proj": "k",
            "visual.vision_model.encoder.layers.{layer}.self_attn.v_proj": "v",
            "visual.vision_model.encoder.layers.{layer}.self_attn.out_proj": "o",
            "visual.vision_model.encoder.layers.{layer}.layer_norm2": "mlp_norm",
            "visual.vision_model.encoder.layers.{layer}.mlp.fc1": "up",
            "visual.vision_model.encoder.layers.{layer}.mlp.fc2": "down",
            "visual.vision_model.post_layernorm": "final_norm",
            "mlp_AR.pre_norm": "merge_norm",
            "mlp_AR.linear_1": "project_up",
            "mlp_AR.linear_2": "project",
        },
        unused={
            "visual.vision_model.head.": {},
            "visual.vision_model.embeddings.packing_position": {},
        },
        keys={
            **vision.PIXEL_KEYS,
            "preprocessor.patch_size": vision.repeated("patch_size"),
            "preprocessor.min_pixels": ConfigKey(
                "min_pixels", int, older=("preprocessor.size.shortest_edge",)
            ),
            "preprocessor.max_pixels": ConfigKey(
                "max_pixels", int, older=("preprocessor.size.longest_edge",)
            ),
            "preprocessor.image_processor_type": written("PaddleOCRVLImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="paddleocr",
        engine="tools/mtmd/models/paddleocr.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "mm.input_norm": "merge_norm",
            "mm.1": "project_up",
            "mm.2": "project",
        },
        keys={
            **qwen_vision.MMPROJ_KEYS,
            **vision.MMPROJ_KEYS,
            "vision.image_min_pixels": int_key("min_pixels"),
            "vision.image_max_pixels": int_key("max_pixels"),
            "v.position_embd.weight": vision.measured(
                "image_size", lambda shape, facts: round(shape[0] ** 0.5) * facts["patch_size"]
            ),
            "vision.image_size": written(lambda facts: int(facts["max_pixels"] ** 0.5)),
        },
    ),
)

FAMILIES = [PADDLEOCR]

WRAPPERS = [
    Multimodal(
        name="paddleocr_vl",
        architecture="PaddleOCRVLForConditionalGeneration",
        releases=("PaddleOCR-VL",),
        text="paddleocr_vl_text",
        prefixes=(),
        towers=(TOWER,),
        tokens={
            "image_token_id": "<|IMAGE_PLACEHOLDER|>",
            "vision_start_token_id": "<|IMAGE_START|>",
        },
        loaded_as=(("model.projector.", "mlp_AR."),),
    ),
]
