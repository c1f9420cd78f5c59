"""llama-quantize's presets, as they are when it has no importance matrix."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Place(NamedTuple):
    """Where a tensor lies, in what kind of model."""

    layer: int
    layers: int
    group: int  # query heads for each key/value head
    experts: int
    is_70b: bool  # as llama.cpp tells it, by the architecture and its depth


_Where = Callable[[Place], bool]
_Rules = Mapping[str, Sequence[tuple[str, _Where]]]  # by kind of tensor; the first that holds wins


def _always(place: Place) -> bool:
    return True


def _first(count: int) -> _Where:
    return lambda place: place.layer < count


def _first_one_in(parts: int) -> _Where:
    return lambda place: place.layer < place.layers // parts


def _ends_and_thirds(place: Place) -> bool:
    """The first and the last eighth of the layers, and every third one between."""
    start, stop = place.layers // 8, 7 * place.layers // 8
    return not start <= place.layer < stop or (place.layer - start) % 3 == 2


def _wide_groups(place: Place) -> bool:
    return place.group >= 4


def _eight_experts(place: Place) -> bool:
    return place.experts == 8


def _not_eight_experts(place: Place) -> bool:
    return place.experts != 8


@dataclass(frozen=True)
class Preset:
    file_type: int  # `general.file_type`
    default: str
    rules: _Rules = field(default_factory=dict)
    head: str = "q6_k"
    experts: str | None = None

    def type_for(self, kind: str, place: Place) -> str:
        """For a matrix other than the head."""
        if kind in ("attn_k", "attn_v") and _eight_experts(place):
            return "q8_0"
        name = next(
            (name for name, where in self.rules.get(kind, ()) if where(place)), self.default
        )
        return "q5_k" if kind == "attn_v" and place.is_70b and name in ("q3_k", "q4_k") else name


_FOR_MIXTRAL = ("q5_k", _eight_experts)
_TERNARY: _Rules = {"token_embd": [("q4_k", _always)]}
_MEDIUM: _Rules = {"attn_v": [("q6_k", _ends_and_thirds)], "ffn_down": [("q6_k", _ends_and_thirds)]}
PRESETS = {
    "f32": Preset(0, "f32"),
    "f16": Preset(1, "f16"),
    "bf16": Preset(32, "bf16"),
    "q4_0": Preset(2, "q4_0"),
    "q4_1": Preset(3, "q4_1"),
    "q5_0": Preset(8, "q5_0"),
    "q5_1": Preset(9, "q5_1"),
    "q8_0": Preset(7, "q8_0", head="q8_0"),
    "q2_k": Preset(
        10,
        "q2_k",
        {
            "attn_v": [("q4_k", _wide_groups), ("q3_k", _always)],
            "attn_output": [_FOR_MIXTRAL, ("q3_k", _always)],
            "ffn_down": [("q3_k", _always)],
        },
    ),
    "q3_k_s": Preset(11, "q3_k", {"attn_output": [_FOR_MIXTRAL]}),
    "q3_k_m": Preset(
        12,
        "q3_k",
        {
            "attn_v": [("q5_k", _first(2)), ("q4_k", _always)],
            "attn_output": [_FOR_MIXTRAL, ("q4_k", _always)],
            "ffn_down": [("q5_k", _first_one_in(16)), ("q4_k", _always)],
        },
    ),
    "q3_k_l": Preset(
        13,
        "q3_k",
        {
            "attn_v": [("q5_k", _always)],
            "attn_output": [("q5_k", _not_eight_experts)],
            "ffn_down": [("q5_k", _always)],
        },
    ),
    "q4_k_s": Preset(
        14,
        "q4_k",
        {
            "attn_v": [("q5_k", _first(4))],
            "attn_output": [_FOR_MIXTRAL],
            "ffn_down": [("q5_k", _first_one_in(8))],
        },
    ),
    "q4_k_m": Preset(15, "q4_k", {**_MEDIUM, "attn_output": [_FOR_MIXTRAL]}),
    "q5_k_s": Preset(16, "q5_k"),
    "q5_k_m": Preset(17, "q5_k", _MEDIUM),
    "q6_k": Preset(18, "q6_k"),
    "tq1_0": Preset(36, "tq1_0", _TERNARY),
    "tq2_0": Preset(37, "tq2_0", _TERNARY),
    "mxfp4_moe": Preset(38, "q8_0", head="q8_0", experts="mxfp4"),
}
PRESETS |= {name: PRESETS[f"{name}_m"] for name in ("q3_k", "q4_k", "q5_k")}
PRESETS["mxfp4"] = PRESETS["mxfp4_moe"]

# For rows that do not divide into blocks of 256.
FALLBACKS = {
    "tq1_0": "q4_0",
    "tq2_0": "q4_0",
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
}

# A matrix stays as it is if its name holds one of these. The first two concern refold's families.
NEVER_QUANTIZED = (
    *("_norm.weight", "ffn_gate_inp.weight", "position_embd", "token_types.weight"),
    *("altup", "laurel", "per_layer_model_proj", "ssm_conv1d", "shortconv.conv.weight"),
    *("attn_rel_b.weight", ".rel_pos", ".patch_embd", ".patch_merger"),
    *("sam.pos_embd", "sam.neck.", "sam.net_"),
    *(f"time_mix_{letter}{digit}.weight" for letter in "wvag" for digit in "012"),
    *(f"time_mix_{name}.weight" for name in ("first", "decay_w1", "decay_w2", "lerp_fused")),
)

DEPTH_OF_70B = {"llama": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}
