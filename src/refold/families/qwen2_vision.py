"""The vision towers of Qwen2-VL and Qwen2.5-VL, which adds windows, gates and RMS norms."""

from dataclasses import replace

from refold.families.common import qwen_vision as qwen
from refold.families.common import vision
from refold.families.common.multimodal import WIDTH, InMmproj, InWrapper, Multimodal
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, whole, written
from refold.model.mapping.table import under
from refold.model.part import Tower
from refold.model.parts.norms import FINAL_NORM
from refold.model.parts.vision import FRAME_PATCHES

_FF, _WHOLE = "intermediate_size", "fullatt_block_indexes"
_ROWS = {**qwen.ROWS, "merger.ln_q": "final_norm"}
_ROWS |= {"merger.mlp.0": "project_up", "merger.mlp.2": "project"}
_PLAIN_MLP = {"blocks.{layer}.mlp.fc1": "up", "blocks.{layer}.mlp.fc2": "down"}
_SIZES = {  # here `hidden_size` is that of the language model
    "vision_config.embed_dim": whole("hidden_size", 1280),
    "vision_config.hidden_size": written(lambda facts: facts[WIDTH]),
    "vision_config.mlp_ratio": ConfigKey(
        _FF,
        default=4,
        encode=lambda facts: facts[_FF] // facts["hidden_size"],
        decode=lambda ratio, facts: {_FF: int(ratio * facts["hidden_size"])},
    ),
}
_PERIOD = ConfigKey(
    _WHOLE,
    int,
    required=True,
    encode=lambda facts: min(facts[_WHOLE], default=facts["num_hidden_layers"]) + 1,
    decode=lambda n, facts: {_WHOLE: list(range(n - 1, facts["num_hidden_layers"], n))},
)
_MMPROJ = InMmproj(
    "qwen2vl_merger",
    qwen.MMPROJ_ROWS,
    {**qwen.MMPROJ_KEYS, "vision.image_size": written(560)},
    older=(vision.SWAPPED_MLP,),
    limits=(vision.OBLONG_MLP,),
)
_DEFAULTS = {**qwen.DEFAULTS, **vision.CLIP_PIXELS, "num_hidden_layers": 32}

TOWER_2 = Family(
    "qwen2_vl_vision",
    "Qwen2VisionTransformerPretrainedModel",
    Tower(FRAME_PATCHES, vision.PLAIN_LAYER, (FINAL_NORM, qwen.MERGER)),
    _DEFAULTS | {"hidden_size": 1280, _FF: 5120, "hidden_act": "quick_gelu"},
    (InWrapper(under("visual.", _ROWS | _PLAIN_MLP), qwen.KEYS | _SIZES, qwen.CONSTANTS), _MMPROJ),
    biases={f"{vision.LAYER_BIASES} final_norm project_up project": True},
    renamed=qwen.RENAMED,
)
TOWER_2_5 = Family(
    "qwen2_5_vl_vision",
    "Qwen2_5_VisionTransformerPretrainedModel",
    Tower(FRAME_PATCHES, vision.GATED_LAYER, (FINAL_NORM, qwen.MERGER)),
    _DEFAULTS
    | {"hidden_size": 3584, _FF: 3420, "hidden_act": "silu"}
    | {"window_size": 112, _WHOLE: [7, 15, 23, 31]},
    (
        InWrapper(
            under("visual.", {**_ROWS, **qwen.GATED_MLP}),
            qwen.KEYS | qwen.OUT_WIDTH,
            qwen.CONSTANTS | {"vision_config.tokens_per_second": 2},
        ),
        replace(
            _MMPROJ,
            projector="qwen2.5vl_merger",
            keys={**_MMPROJ.keys, "vision.n_wa_pattern": _PERIOD},
        ),
    ),
    biases={"q k v o gate up down project_up project": True},
    renamed=qwen.RENAMED,
)

WRAPPERS = [
    Multimodal(name, f"{kind}ForConditionalGeneration", f"{name}_text", (), (tower,), qwen.TOKENS)
    for name, kind, tower in (
        ("qwen2_vl", "Qwen2VL", TOWER_2),
        ("qwen2_5_vl", "Qwen2_5_VL", TOWER_2_5),
    )
]
