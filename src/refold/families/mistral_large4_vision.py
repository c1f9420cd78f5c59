"""Mistral Large 4's vision tower: Pixtral's, under the names of Mistral's own files."""

from dataclasses import replace

from refold.families.pixtral import MERGING_TOWER
from refold.spellings import Multimodal, Spelling, interleaved, shaped

TOWER = replace(
    MERGING_TOWER,
    hf=Spelling(
        rows={
            "vision_encoder.patch_conv": shaped("patch", "hidden | color | row | col"),
            "vision_encoder.ln_pre": "first_norm",
            "vision_encoder.transformer.layers.{layer}.attention_norm": "attn_norm",
            "vision_encoder.transformer.layers.{layer}.attention.wq": interleaved("q"),
            "vision_encoder.transformer.layers.{layer}.attention.wk": interleaved("k"),
            "vision_encoder.transformer.layers.{layer}.attention.wv": "v",
            "vision_encoder.transformer.layers.{layer}.attention.wo": "o",
            "vision_encoder.transformer.layers.{layer}.ffn_norm": "mlp_norm",
            "vision_encoder.transformer.layers.{layer}.feed_forward.w1": "gate",
            "vision_encoder.transformer.layers.{layer}.feed_forward.w3": "up",
            "vision_encoder.transformer.layers.{layer}.feed_forward.w2": "down",
            "pre_mm_projector_norm": "merge_norm",
            "patch_merger.merging_layer": "merge",
            "vision_language_adapter.w_in": "project_up",
            "vision_language_adapter.w_out": "project",
        },
        keys=MERGING_TOWER.spelling("hf").keys,
    ),
    mlx=(),
)

WRAPPERS = [
    Multimodal(
        name="mistral_large4",
        architecture="MistralLarge4ForConditionalGeneration",
        releases=("Mistral Large 4",),
        text="mistral_large4_text",
        prefixes=(),
        towers=(TOWER,),
        tokens={"image_token_index": "[IMG]"},
        loaded_as=(
            ("model.multi_modal_projector.linear_1", "vision_language_adapter.w_in"),
            ("model.multi_modal_projector.linear_2", "vision_language_adapter.w_out"),
        ),
    ),
]
