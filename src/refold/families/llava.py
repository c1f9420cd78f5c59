"""LLaVA: the output of some layers of a CLIP or SigLIP tower, through an MLP."""

from refold.spellings import (
    ABSENT,
    OUTSIDE,
    Config,
    ConfigKey,
    Facts,
    Family,
    Multimodal,
    Spelling,
    parts,
    qwen_vision,
    shaped,
    vision,
    written,
    wrong_if,
)


def _feature_layers(facts: Facts) -> list[int]:
    """Return the states that the projector takes. State 0 is the input of the first layer."""
    stated = facts.get("vision_feature_layer", -2)
    states = stated if isinstance(stated, list) else [stated]
    return [state % (facts["num_hidden_layers"] + 1) for state in states]


def _tower(*first: parts.Parts) -> parts.Tower:
    features = parts.Part(
        restate=lambda facts: {"vision_feature_layer": _feature_layers(facts)},
        restated=("vision_feature_layer",),
    )
    mlp = parts.projector(
        lambda facts: facts["hidden_size"] * len(_feature_layers(facts)),
        "text_hidden_size",
        "text_hidden_size",
    )
    last = (parts.norm("final_norm", parts.Trait.OPTIONAL), features, mlp)
    return parts.Tower((parts.PATCHES, first, parts.LAYER_NORMS), vision.PLAIN_LAYER, last)


def _decode_feature_layers(states: list[int], facts: Facts) -> Config:
    back = [state - facts["num_hidden_layers"] - 1 for state in sorted(states)]
    return {"vision_feature_layer": back if back[1:] else back[0]}


_STATES = ConfigKey(
    "vision_feature_layer",
    list,
    encode=lambda facts: (
        ABSENT if facts.get("vision_feature_layer", -2) == -2 else _feature_layers(facts)
    ),
    decode=_decode_feature_layers,
)

CLIP = Family(
    name="clip_vision_model",
    architecture="CLIPVisionModel",
    tower=_tower(
        parts.CLASS_TOKEN,
        parts.patch_positions(lambda f: parts.patch_count(f) + 1),
        parts.norm("first_norm"),
    ),
    defaults={
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "num_channels": 3,
        "patch_size": 32,
        "hidden_act": "quick_gelu",
        "layer_norm_eps": 1e-05,
        "image_size": 224,
        "multimodal_projector_bias": True,
        "projector_hidden_act": "gelu",
        "vision_feature_select_strategy": "default",
    },
    biases={
        "project_up project": "multimodal_projector_bias",
        "attn_norm q k v o mlp_norm up down first_norm final_norm": True,
    },
    section="vision_config",
    hf=Spelling(
        claims=lambda own: own.get("model_type", "clip_vision_model") == "clip_vision_model",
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
            "vision_tower.vision_model.embeddings.class_embedding{|}": "class_token",
            "vision_tower.vision_model.pre_layrnorm": "first_norm",
            "multi_modal_projector.linear_1": "project_up",
            "multi_modal_projector.linear_2": "project",
        },
        keys={
            **vision.PIXEL_KEYS,
            "vision_feature_layer": "vision_feature_layer",
            "multimodal_projector_bias": "multimodal_projector_bias",
            "projector_hidden_act": "projector_hidden_act",
            "vision_feature_select_strategy": ConfigKey(
                "vision_feature_select_strategy",
                default="default",
                encode=lambda facts: facts["vision_feature_select_strategy"],
            ),
            "image_seq_length": written(lambda facts: parts.patch_count(dict(facts))),
            "preprocessor.crop_size": vision.square("height", "width"),
            "preprocessor.size": vision.square("shortest_edge"),
            "processor.patch_size": vision.repeated("patch_size"),
            "processor.vision_feature_select_strategy": vision.repeated(
                "vision_feature_select_strategy"
            ),
            "preprocessor.image_processor_type": written("CLIPImageProcessor"),
            "processor.num_additional_image_tokens": written(1),
        },
    ),
    gguf=Spelling(
        name="mlp",
        engine="tools/mtmd/models/llava.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "mm.0": "project_up",
            "mm.2": "project",
            # llama.cpp would apply the last norm if it found it, and LLaVA does not.
            "v.unused_post_ln": "final_norm",
        },
        older=(vision.SWAPPED_MLP,),
        keys={
            **qwen_vision.MMPROJ_KEYS,
            **vision.MMPROJ_KEYS,
            "vision.feature_layer": _STATES,
        },
        assumes={
            **vision.OBLONG_MLP,
            "vision_tower": wrong_if(
                lambda _: True,
                "puts the class token after the patches, so its embeddings differ from "
                "those of transformers",
            ),
        },
    ),
)

SIGLIP = Family(
    name="siglip_vision_model",
    architecture="SiglipVisionModel",
    tower=_tower(parts.patch_positions()),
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
        "multimodal_projector_bias": True,
        "projector_hidden_act": "gelu",
        "vision_feature_select_strategy": "full",
    },
    biases={
        "project_up project": "multimodal_projector_bias",
        "attn_norm q k v o mlp_norm up down final_norm": True,
        "patch": True,
    },
    section="vision_config",
    hf=Spelling(
        claims=lambda own: own.get("model_type") == "siglip_vision_model",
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
            "multi_modal_projector.linear_1": "project_up",
            "multi_modal_projector.linear_2": "project",
        },
        unused={"vision_tower.head.": {"vision_config.vision_use_head": False}},
        keys={
            **vision.PIXEL_KEYS,
            "vision_feature_layer": "vision_feature_layer",
            "multimodal_projector_bias": "multimodal_projector_bias",
            "projector_hidden_act": "projector_hidden_act",
            "vision_feature_select_strategy": ConfigKey(
                "vision_feature_select_strategy",
                default="default",
                encode=lambda facts: facts["vision_feature_select_strategy"],
            ),
            "image_seq_length": written(lambda facts: parts.patch_count(dict(facts))),
            "preprocessor.crop_size": vision.square("height", "width"),
            "preprocessor.size": vision.square("height", "width"),
            "processor.patch_size": vision.repeated("patch_size"),
            "processor.vision_feature_select_strategy": vision.repeated(
                "vision_feature_select_strategy"
            ),
            "preprocessor.image_processor_type": written("SiglipImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="mlp",
        engine="tools/mtmd/models/llava.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            "mm.0": "project_up",
            "mm.2": "project",
            "v.unused_post_ln": "final_norm",
        },
        older=(vision.SWAPPED_MLP,),
        keys={
            **qwen_vision.MMPROJ_KEYS,
            **vision.MMPROJ_KEYS,
            "vision.feature_layer": _STATES,
        },
        assumes=vision.OBLONG_MLP,
    ),
)

WRAPPERS = [
    Multimodal(
        name="llava",
        architecture="LlavaForConditionalGeneration",
        releases=("LLaVA",),
        text="llama",
        any_text=True,
        prefixes=OUTSIDE,
        towers=(CLIP,),
        tokens={"image_token_index": "<image>"},
    ),
    Multimodal(
        name="llava",
        architecture="LlavaForConditionalGeneration",
        releases=("LLaVA",),
        text="llama",
        any_text=True,
        prefixes=OUTSIDE,
        towers=(SIGLIP,),
        tokens={"image_token_index": "<image>"},
    ),
]
