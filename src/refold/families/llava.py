"""LLaVA: the output of some layers of a CLIP or SigLIP tower, through an MLP."""

from dataclasses import replace

from refold.families.common import vision
from refold.families.common.gguf import Limit
from refold.families.common.multimodal import (
    OUTSIDE,
    PROCESSOR,
    WHOLE_PROCESSOR,
    WIDTH,
    InMmproj,
    InWrapper,
    Multimodal,
)
from refold.families.llama import LLAMA
from refold.model.config import ABSENT, Config
from refold.model.family import Family, Switches
from refold.model.mapping.config_map import ConfigKey, Facts, written
from refold.model.mapping.table import overlay, under
from refold.model.part import Part, Parts, Tower
from refold.model.parts.norms import LAYER_NORMS, norm
from refold.model.parts.vision import CLASS_TOKEN, PATCHES, patch_count, patch_positions, projector
from refold.model.traits import Trait

_TAKEN, _STRATEGY = "vision_feature_layer", "vision_feature_select_strategy"
_BIAS, _ACTIVATION = "multimodal_projector_bias", "projector_hidden_act"


def _taken(facts: Facts) -> list[int]:
    """The states that the projector takes. State 0 is the input of the first layer."""
    stated = facts.get(_TAKEN, -2)
    states = stated if isinstance(stated, list) else [stated]
    return [state % (facts["num_hidden_layers"] + 1) for state in states]


def _from_the_end(states: list[int], facts: Facts) -> Config:
    back = [state - facts["num_hidden_layers"] - 1 for state in sorted(states)]
    return {_TAKEN: back if back[1:] else back[0]}


def _tower(*first: Parts) -> Tower:
    features = Part(restate=lambda facts: {_TAKEN: _taken(facts)}, restated=(_TAKEN,))
    mlp = projector(lambda facts: facts["hidden_size"] * len(_taken(facts)), WIDTH, WIDTH)
    last = (norm("final_norm", Trait.OPTIONAL), features, mlp)
    return Tower((PATCHES, first, LAYER_NORMS), vision.PLAIN_LAYER, last)


_ROWS = {**vision.CLIP_ROWS, "embeddings.class_embedding{|}": "class_token"}
_IN_WRAPPER = InWrapper(
    under("vision_tower.vision_model.", _ROWS | {"pre_layrnorm": "first_norm"})
    | under("multi_modal_projector.", {"linear_1": "project_up", "linear_2": "project"}),
    {
        **vision.PIXEL_KEYS,
        _TAKEN: _TAKEN,
        _BIAS: _BIAS,
        _ACTIVATION: _ACTIVATION,
        _STRATEGY: ConfigKey(_STRATEGY, default="default", encode=lambda facts: facts[_STRATEGY]),
        "image_seq_length": written(lambda facts: patch_count(dict(facts))),
        f"{PROCESSOR}.crop_size": vision.square("height", "width"),
        f"{PROCESSOR}.size": vision.square("shortest_edge"),
        **{f"{WHOLE_PROCESSOR}.{k}": vision.repeated(k) for k in ("patch_size", _STRATEGY)},
    },
    {f"{PROCESSOR}.image_processor_type": "CLIPImageProcessor"}
    | {f"{WHOLE_PROCESSOR}.num_additional_image_tokens": 1},
    claims=lambda own: own.get("model_type", "clip_vision_model") == "clip_vision_model",
)
_STATES = ConfigKey(
    _TAKEN,
    list,
    encode=lambda facts: ABSENT if facts.get(_TAKEN, -2) == -2 else _taken(facts),
    decode=_from_the_end,
)
_IN_MMPROJ = InMmproj(
    "mlp",
    # llama.cpp would apply the last norm if it found it, and LLaVA does not.
    overlay(vision.MMPROJ_ROWS, {**vision.MLP_PROJECTOR, "v.unused_post_ln": "final_norm"}),
    {**vision.MMPROJ_KEYS, "vision.feature_layer": _STATES},
    older=(vision.SWAPPED_MLP,),
    limits=(vision.OBLONG_MLP,),
)
_CLASS_LAST = Limit(
    lambda _: True,
    "puts the class token after the patches, so its embeddings differ from those of transformers",
    refuses=False,
)
_DEFAULTS = {"image_size": 224, _BIAS: True, _ACTIVATION: "gelu"}
_BIASES: Switches = {
    "project_up project": _BIAS,
    f"{vision.LAYER_BIASES} first_norm final_norm": True,
}

CLIP = Family(
    "clip_vision_model",
    "CLIPVisionModel",
    _tower(CLASS_TOKEN, patch_positions(lambda f: patch_count(f) + 1), norm("first_norm")),
    {**vision.SIGLIP_DEFAULTS, **vision.CLIP_PIXELS, **_DEFAULTS, _STRATEGY: "default"}
    | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    (_IN_WRAPPER, replace(_IN_MMPROJ, limits=(vision.OBLONG_MLP, _CLASS_LAST))),
    biases=_BIASES,
)
SIGLIP = Family(
    "siglip_vision_model",
    "SiglipVisionModel",
    _tower(patch_positions()),
    {**vision.SIGLIP_DEFAULTS, **_DEFAULTS, _STRATEGY: "full"},
    (
        replace(
            _IN_WRAPPER,
            keys={**_IN_WRAPPER.keys, f"{PROCESSOR}.size": vision.square("height", "width")},
            constants={f"{PROCESSOR}.image_processor_type": "SiglipImageProcessor"},
            claims=lambda own: own.get("model_type") == "siglip_vision_model",
            unused=("vision_tower.head.",),
            without_unused={"vision_config.vision_use_head": False},
        ),
        _IN_MMPROJ,
    ),
    biases={**_BIASES, "patch": True},
)

WRAPPERS = [
    Multimodal(
        "llava",
        "LlavaForConditionalGeneration",
        LLAMA.name,
        OUTSIDE,
        (tower,),
        {"image_token_index": "<image>"},
        any_text=True,
    )
    for tower in (CLIP, SIGLIP)
]
