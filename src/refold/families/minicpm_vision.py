"""MiniCPM-V 4.6 and its kin: a SigLIP tower that joins squares of patches midway, and at its end."""

from dataclasses import replace

from refold.spellings import (
    INSIDE,
    Config,
    ConfigKey,
    Constant,
    Family,
    Multimodal,
    Spelling,
    coded,
    delta_net,
    int_key,
    parts,
    shaped,
    vision,
    written,
)


def _joined_size(facts: Config) -> int:
    return int(4 * facts["hidden_size"])


# After the layer `insert_layer_id`, patches attend within their square, and an MLP joins them.
_MIDWAY: parts.Parts = (
    parts.norm("window_norm"),
    *(parts.linear(f"window_{role}", "hidden_size", "hidden_size") for role in "qkvo"),
    parts.norm_over("join_norm", _joined_size),
    parts.projector(
        _joined_size, lambda facts: 4 * facts["intermediate_size"], "hidden_size", "join"
    ),
)
_MIDWAY_ROLES = "window_norm window_q window_k window_v window_o join_norm join_up join"
_MODES = {4: "16x", 2: "4x"}  # by the side of the square that a token stands for

TOWER = Family(
    name="minicpmv4_6_vision",
    architecture="MiniCPMV4_6VisionModel",
    tower=parts.Tower(
        (parts.PATCHES, parts.patch_positions(), parts.LAYER_NORMS),
        vision.PLAIN_LAYER,
        (
            _MIDWAY,
            parts.FINAL_NORM,
            parts.norm_over("project_norm", _joined_size),
            parts.projector(_joined_size, _joined_size, "text_hidden_size"),
        ),
    ),
    defaults={
        **vision.SIGLIP_DEFAULTS,
        "insert_layer_id": 6,
        "window_kernel_size": [2, 2],
        "merge_kernel_size": [2, 2],
        "merger_times": 1,
        "downsample_mode": "16x",
        "scale_resolution": 448,
        "max_slice_nums": 9,
    },
    biases={f"{vision.SIGLIP_BIASES} {_MIDWAY_ROLES} project_norm project_up project": True},
    section="vision_config",
    hf=Spelling(
        rows={
            "model.vision_tower.embeddings.patch_embedding": shaped(
                "patch", "hidden | color | row | col"
            ),
            "model.vision_tower.embeddings.position_embedding": "positions",
            "model.vision_tower.encoder.layers.{layer}.layer_norm1": "attn_norm",
            "model.vision_tower.encoder.layers.{layer}.self_attn.q_proj": "q",
            "model.vision_tower.encoder.layers.{layer}.self_attn.k_proj": "k",
            "model.vision_tower.encoder.layers.{layer}.self_attn.v_proj": "v",
            "model.vision_tower.encoder.layers.{layer}.self_attn.out_proj": "o",
            "model.vision_tower.encoder.layers.{layer}.layer_norm2": "mlp_norm",
            "model.vision_tower.encoder.layers.{layer}.mlp.fc1": "up",
            "model.vision_tower.encoder.layers.{layer}.mlp.fc2": "down",
            "model.vision_tower.post_layernorm": "final_norm",
            "model.vision_tower.vit_merger.layer_norm1": "window_norm",
            "model.vision_tower.vit_merger.self_attn.q_proj": "window_q",
            "model.vision_tower.vit_merger.self_attn.k_proj": "window_k",
            "model.vision_tower.vit_merger.self_attn.v_proj": "window_v",
            "model.vision_tower.vit_merger.self_attn.out_proj": "window_o",
            "model.vision_tower.vit_merger.pre_norm": "join_norm",
            "model.vision_tower.vit_merger.linear_1": "join_up",
            "model.vision_tower.vit_merger.linear_2": "join",
            "model.merger.mlp.0.pre_norm": "project_norm",
            "model.merger.mlp.0.linear_1": "project_up",
            "model.merger.mlp.0.linear_2": "project",
        },
        keys={
            **vision.PIXEL_KEYS,
            "insert_layer_id": int_key("insert_layer_id", 6),
            "merge_kernel_size": "merge_kernel_size",
            "merger_times": "merger_times",
            "downsample_mode": "downsample_mode",
            "preprocessor.downsample_mode": vision.repeated("downsample_mode"),
            "preprocessor.scale_resolution": "scale_resolution",
            "preprocessor.max_slice_nums": "max_slice_nums",
            "preprocessor.patch_size": vision.repeated("patch_size"),
        },
    ),
    gguf=Spelling(
        name="minicpmv4_6",
        engine="tools/mtmd/models/minicpmv.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "v.vit_merger.ln1": "window_norm",
            "v.vit_merger.attn_q": "window_q",
            "v.vit_merger.attn_k": "window_k",
            "v.vit_merger.attn_v": "window_v",
            "v.vit_merger.attn_out": "window_o",
            "v.vit_merger.ds_ln": "join_norm",
            "v.vit_merger.ds_ffn_up": "join_up",
            "v.vit_merger.ds_ffn_down": "join",
            "mm.input_norm": "project_norm",
            "mm.up": "project_up",
            "mm.down": "project",
        },
        older=(vision.SWAPPED_MLP,),
        keys={
            **vision.MMPROJ_KEYS,
            **vision.MMPROJ_SLICE_KEYS,
            "vision.projector.scale_factor": coded("downsample_mode", _MODES, 4),
            "vision.wa_layer_indexes": ConfigKey(
                "insert_layer_id",
                list,
                encode=lambda facts: [facts["insert_layer_id"]],
                decode=lambda layers, _: {"insert_layer_id": layers[0]},
            ),
        },
        assumes={**vision.OBLONG_MLP, **vision.SEVENTY_POSITIONS},
    ),
)
_GGUF = TOWER.spelling("gguf")
TOWER_4_7 = replace(
    TOWER,
    name="minicpmv4_7_vision",
    gguf=replace(
        _GGUF,
        name="minicpmv4_7",
        # llama.cpp puts the tokens between slices among the image's own. The last is a newline.
        constants={"v.tok_embd_sep": Constant(token=("</image>", "<slice>", "</slice>", "\u010a"))},
    ),
)
OCR_TOWER = replace(
    TOWER,
    name="minicpm_ocr_vision",
    defaults={**TOWER.defaults, "downsample_mode": "4x"},
    gguf=replace(_GGUF, name="minicpm_ocr_1_0"),
)
_TOKENS = {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
_PROCESSOR = {"preprocessor.image_processor_type": written("MiniCPMV4_6ImageProcessor")}

WRAPPERS = [
    Multimodal(
        name="minicpmv4_6",
        architecture="MiniCPMV4_6ForConditionalGeneration",
        releases=("MiniCPM-V 4.6",),
        text="qwen3_5_text",
        any_text=True,
        prefixes=INSIDE,
        towers=(TOWER,),
        tokens=_TOKENS,
        keys=_PROCESSOR,
    ),
    Multimodal(
        name="minicpmv4_7",
        architecture="MiniCPMV4_7ForConditionalGeneration",
        releases=("MiniCPM-V 4.7",),
        text="qwen3_5_text",
        any_text=True,
        prefixes=INSIDE,
        towers=(TOWER_4_7,),
        tokens={
            **_TOKENS,
            "image_start_id": "<image>",
            "image_end_id": "</image>",
            "slice_start_id": "<slice>",
            "slice_end_id": "</slice>",
            "newline_id": "\u010a",
        },
        keys=_PROCESSOR,
        text_facts={delta_net.SECTION_ORDER: lambda _: "zyxt"},
    ),
    Multimodal(
        name="minicpm_ocr",
        architecture="MiniCPMOcrForConditionalGeneration",
        releases=("MiniCPM-OCR",),
        text="qwen3_5_text",
        any_text=True,
        prefixes=INSIDE,
        towers=(OCR_TOWER,),
        tokens=_TOKENS,
        keys={"preprocessor.image_processor_type": written("MiniCPMOcrImageProcessor")},
    ),
]
