"""Pixtral's vision tower, alone in LLaVA's wrapper or with a merger in Mistral 3 and LightOnOCR."""

from refold.families.ministral3 import MINISTRAL3
from refold.families.mistral import MISTRAL
from refold.families.mistral4 import MISTRAL4
from refold.spellings import (
    INSIDE,
    OUTSIDE,
    ConfigKey,
    Constant,
    Family,
    Multimodal,
    Spelling,
    hf,
    int_key,
    interleaved,
    latent,
    mlx,
    parts,
    qwen_vision,
    rope_type,
    shaped,
    stored,
    vision,
    written,
    wrong_if,
)


def _tower(*last: parts.Parts) -> parts.Tower:
    return parts.Tower((parts.PATCHES, parts.norm("first_norm")), vision.GATED_LAYER, last)


_MERGER = (
    parts.norm("merge_norm"),
    parts.linear("merge", parts.merged("spatial_merge_size"), "hidden_size"),
)

MERGING_TOWER = Family(
    name="pixtral",
    architecture="PixtralVisionModel",
    tower=_tower(_MERGER, parts.projector("hidden_size", "text_hidden_size", "text_hidden_size")),
    defaults={
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_channels": 3,
        "image_size": 1024,
        "patch_size": 16,
        "hidden_act": "gelu",
        "rope_theta": 10000.0,
        "projector_hidden_act": "gelu",
        "vision_feature_layer": -1,
        "spatial_merge_size": 2,
        "multimodal_projector_bias": False,
    },
    biases={"project_up project": "multimodal_projector_bias"},
    section="vision_config",
    hf=Spelling(
        rows={
            "vision_tower.patch_conv": shaped("patch", "hidden | color | row | col"),
            "vision_tower.ln_pre": "first_norm",
            "vision_tower.transformer.layers.{layer}.attention_norm": "attn_norm",
            "vision_tower.transformer.layers.{layer}.attention.q_proj": "q",
            "vision_tower.transformer.layers.{layer}.attention.k_proj": "k",
            "vision_tower.transformer.layers.{layer}.attention.v_proj": "v",
            "vision_tower.transformer.layers.{layer}.attention.o_proj": "o",
            "vision_tower.transformer.layers.{layer}.ffn_norm": "mlp_norm",
            "vision_tower.transformer.layers.{layer}.feed_forward.gate_proj": "gate",
            "vision_tower.transformer.layers.{layer}.feed_forward.up_proj": "up",
            "vision_tower.transformer.layers.{layer}.feed_forward.down_proj": "down",
            "multi_modal_projector.linear_1": "project_up",
            "multi_modal_projector.linear_2": "project",
            "multi_modal_projector.norm": "merge_norm",
            "multi_modal_projector.patch_merger.merging_layer": "merge",
        },
        keys={
            **qwen_vision.HF_KEYS,
            "multimodal_projector_bias": "multimodal_projector_bias",
            "vision_feature_layer": "vision_feature_layer",
            "projector_hidden_act": "projector_hidden_act",
            "preprocessor.size": vision.square("longest_edge"),
            "preprocessor.patch_size": vision.repeated("patch_size"),
            "processor.patch_size": vision.repeated("patch_size"),
            "spatial_merge_size": "spatial_merge_size",
            "processor.spatial_merge_size": vision.repeated("spatial_merge_size"),
            "preprocessor.image_processor_type": written("PixtralImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="pixtral",
        engine="tools/mtmd/models/pixtral.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "v.blk.{layer}.attn_q": interleaved("q"),
            "v.blk.{layer}.attn_k": interleaved("k"),
            "mm.input_norm": "merge_norm",
            "mm.patch_merger": "merge",
            "mm.1": "project_up",
            "mm.2": "project",
        },
        constants={"v.token_embd.img_break": Constant(token="[IMG_BREAK]")},
        keys={
            **qwen_vision.MMPROJ_KEYS,
            "vision.attention.layer_norm_epsilon": written(1e-05),
            "mm.1.bias": vision.present("multimodal_projector_bias"),
            "vision.spatial_merge_size": int_key("spatial_merge_size", required=True),
        },
    ),
    mlx=Spelling(
        engine="mlx_vlm/models/pixtral/vision.py",
        rows={
            "vision_tower.vision_model.patch_conv": stored("patch", "hidden | row | col | color"),
            "vision_tower.vision_model.ln_pre": "first_norm",
            "vision_tower.vision_model.transformer.layers.{layer}.attention_norm": "attn_norm",
            "vision_tower.vision_model.transformer.layers.{layer}.attention.q_proj": "q",
            "vision_tower.vision_model.transformer.layers.{layer}.attention.k_proj": "k",
            "vision_tower.vision_model.transformer.layers.{layer}.attention.v_proj": "v",
            "vision_tower.vision_model.transformer.layers.{layer}.attention.o_proj": "o",
            "vision_tower.vision_model.transformer.layers.{layer}.ffn_norm": "mlp_norm",
            "vision_tower.vision_model.transformer.layers.{layer}.feed_forward.gate_proj": "gate",
            "vision_tower.vision_model.transformer.layers.{layer}.feed_forward.up_proj": "up",
            "vision_tower.vision_model.transformer.layers.{layer}.feed_forward.down_proj": "down",
            "multi_modal_projector.linear_1": "project_up",
            "multi_modal_projector.linear_2": "project",
            "multi_modal_projector.norm": "merge_norm",
            "multi_modal_projector.patch_merger.merging_layer": "merge",
        },
        keys={"vision_config.head_dim": vision.repeated("head_dim")},
        assumes={"hidden_act": "silu", "projector_hidden_act": "gelu"},
    ),
)

_PLAIN_TOWER = Family(
    name="pixtral",
    architecture="PixtralVisionModel",
    tower=_tower(parts.projector("hidden_size", "text_hidden_size", "text_hidden_size")),
    defaults={
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_channels": 3,
        "image_size": 1024,
        "patch_size": 16,
        "hidden_act": "gelu",
        "rope_theta": 10000.0,
        "projector_hidden_act": "gelu",
        "vision_feature_layer": -1,
        "multimodal_projector_bias": True,
    },
    biases={"project_up project": "multimodal_projector_bias"},
    section="vision_config",
    hf=Spelling(
        claims=lambda own: own.get("model_type") == "pixtral",
        rows={
            "vision_tower.patch_conv": shaped("patch", "hidden | color | row | col"),
            "vision_tower.ln_pre": "first_norm",
            "vision_tower.transformer.layers.{layer}.attention_norm": "attn_norm",
            "vision_tower.transformer.layers.{layer}.attention.q_proj": "q",
            "vision_tower.transformer.layers.{layer}.attention.k_proj": "k",
            "vision_tower.transformer.layers.{layer}.attention.v_proj": "v",
            "vision_tower.transformer.layers.{layer}.attention.o_proj": "o",
            "vision_tower.transformer.layers.{layer}.ffn_norm": "mlp_norm",
            "vision_tower.transformer.layers.{layer}.feed_forward.gate_proj": "gate",
            "vision_tower.transformer.layers.{layer}.feed_forward.up_proj": "up",
            "vision_tower.transformer.layers.{layer}.feed_forward.down_proj": "down",
            "multi_modal_projector.linear_1": "project_up",
            "multi_modal_projector.linear_2": "project",
        },
        keys={
            **qwen_vision.HF_KEYS,
            "multimodal_projector_bias": "multimodal_projector_bias",
            "vision_feature_layer": ConfigKey("vision_feature_layer", default=-2),
            "projector_hidden_act": "projector_hidden_act",
            "preprocessor.size": vision.square("longest_edge"),
            "preprocessor.patch_size": vision.repeated("patch_size"),
            "processor.patch_size": vision.repeated("patch_size"),
            "preprocessor.image_processor_type": written("PixtralImageProcessor"),
            "vision_feature_select_strategy": written("full"),
        },
    ),
    gguf=Spelling(
        name="pixtral",
        engine="tools/mtmd/models/pixtral.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "v.blk.{layer}.attn_q": interleaved("q"),
            "v.blk.{layer}.attn_k": interleaved("k"),
            "mm.1": "project_up",
            "mm.2": "project",
        },
        constants={"v.token_embd.img_break": Constant(token="[IMG_BREAK]")},
        keys={
            **qwen_vision.MMPROJ_KEYS,
            "vision.attention.layer_norm_epsilon": written(1e-05),
            "mm.1.bias": vision.present("multimodal_projector_bias"),
        },
    ),
)

_OCR_TOWER = Family(
    name="pixtral",
    architecture="PixtralVisionModel",
    tower=_tower(_MERGER, parts.projector("hidden_size", "text_hidden_size", "text_hidden_size")),
    defaults={
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_channels": 3,
        "image_size": 1024,
        "patch_size": 16,
        "hidden_act": "gelu",
        "rope_theta": 10000.0,
        "projector_hidden_act": "gelu",
        "vision_feature_layer": -1,
        "spatial_merge_size": 2,
        "multimodal_projector_bias": False,
    },
    biases={"project_up project": "multimodal_projector_bias"},
    section="vision_config",
    hf=Spelling(
        rows={
            "model.vision_encoder.patch_conv": shaped("patch", "hidden | color | row | col"),
            "model.vision_encoder.ln_pre": "first_norm",
            "model.vision_encoder.transformer.layers.{layer}.attention_norm": "attn_norm",
            "model.vision_encoder.transformer.layers.{layer}.attention.q_proj": "q",
            "model.vision_encoder.transformer.layers.{layer}.attention.k_proj": "k",
            "model.vision_encoder.transformer.layers.{layer}.attention.v_proj": "v",
            "model.vision_encoder.transformer.layers.{layer}.attention.o_proj": "o",
            "model.vision_encoder.transformer.layers.{layer}.ffn_norm": "mlp_norm",
            "model.vision_encoder.transformer.layers.{layer}.feed_forward.gate_proj": "gate",
            "model.vision_encoder.transformer.layers.{layer}.feed_forward.up_proj": "up",
            "model.vision_encoder.transformer.layers.{layer}.feed_forward.down_proj": "down",
            "model.vision_projection.linear_1": "project_up",
            "model.vision_projection.linear_2": "project",
            "model.vision_projection.norm": "merge_norm",
            "model.vision_projection.patch_merger.merging_layer": "merge",
        },
        keys={
            **qwen_vision.HF_KEYS,
            "multimodal_projector_bias": "multimodal_projector_bias",
            "vision_feature_layer": "vision_feature_layer",
            "projector_hidden_act": "projector_hidden_act",
            "preprocessor.size": vision.square("longest_edge"),
            "preprocessor.patch_size": vision.repeated("patch_size"),
            "processor.patch_size": vision.repeated("patch_size"),
            "spatial_merge_size": "spatial_merge_size",
            "processor.spatial_merge_size": vision.repeated("spatial_merge_size"),
            "preprocessor.image_processor_type": written("PixtralImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="lightonocr",
        engine="tools/mtmd/models/pixtral.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "v.blk.{layer}.attn_q": interleaved("q"),
            "v.blk.{layer}.attn_k": interleaved("k"),
            "mm.input_norm": "merge_norm",
            "mm.patch_merger": "merge",
            "mm.1": "project_up",
            "mm.2": "project",
        },
        keys={
            **qwen_vision.MMPROJ_KEYS,
            "vision.attention.layer_norm_epsilon": written(1e-05),
            "mm.1.bias": vision.present("multimodal_projector_bias"),
            "vision.spatial_merge_size": int_key("spatial_merge_size", required=True),
        },
    ),
)

WRAPPERS = [
    Multimodal(
        name="mistral3",
        architecture="Mistral3ForConditionalGeneration",
        releases=("Mistral Small 3.1", "Ministral 3"),
        text="mistral",
        any_text=True,
        prefixes=OUTSIDE,
        towers=(MERGING_TOWER,),
        tokens={"image_token_index": "[IMG]"},
        mlx={
            MISTRAL.name: mlx.in_vlm(
                MISTRAL, "mlx_vlm/models/pixtral/language.py", rope_scalings=("linear",)
            ),
            MINISTRAL3.name: mlx.in_vlm(MINISTRAL3, "mlx_vlm/models/mistral3/language.py"),
            MISTRAL4.name: mlx.in_vlm(
                MISTRAL4,
                "mlx_vlm/models/mistral4/language.py",
                rows=hf.DECODER | latent.HF_ROWS | hf.SHARED_EXPERTS | hf.ROUTER | mlx.EXPERTS,
                types={"router": mlx.EIGHT_BITS},
                assumes={
                    "mscale_all_dim": wrong_if(
                        lambda f: (
                            rope_type(f["rope_scaling"]) == "yarn"
                            and f["rope_scaling"].get("mscale_all_dim")
                        ),
                        "leaves out the factor by which YaRN scales this model's attention. mlx-lm "
                        "has it, and takes --text-only",
                    ),
                    "n_group": wrong_if(
                        lambda f: (f["topk_group"] or 1) < (f["n_group"] or 1),
                        "chooses among all groups of experts",
                    ),
                },
            ),
        },
    ),
    Multimodal(
        name="llava",
        architecture="LlavaForConditionalGeneration",
        releases=("LLaVA",),
        text="llama",
        any_text=True,
        prefixes=OUTSIDE,
        towers=(_PLAIN_TOWER,),
        tokens={"image_token_index": "[IMG]"},
    ),
    Multimodal(
        name="lighton_ocr",
        architecture="LightOnOcrForConditionalGeneration",
        releases=("LightOnOCR",),
        text="qwen3",
        any_text=True,
        prefixes=INSIDE,
        towers=(_OCR_TOWER,),
        tokens={"image_token_id": "<|image_pad|>"},
    ),
]
