"""llama-quantize's presets: the type that each gives to each kind of tensor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple


class Place(NamedTuple):
    """Where a tensor lies, in what kind of model."""

    ordinal: int  # how many tensors of its kind come before it
    layer: int  # the same, except that the FFN of a mixture goes by the number in its name
    layers: int
    group: int  # query heads for each key/value head
    experts: int
    is_70b: bool  # as llama.cpp tells it, by the architecture and its depth
    is_falcon: bool
    has_imatrix: bool


_Where = Callable[[Place], bool]
_Rules = Mapping[str, Sequence[tuple[str, _Where]]]  # by kind of tensor; the first that holds wins


def _always(place: Place) -> bool:
    return True


def _first(count: int) -> _Where:
    return lambda place: place.layer < count


def _first_one_in(parts: int) -> _Where:
    return lambda place: place.layer < place.layers // parts


def _first_eighth_by_ordinal(place: Place) -> bool:
    return place.ordinal < place.layers // 8


def _middle(place: Place) -> bool:
    """Return whether a layer is in neither the first nor the last eighth."""
    return place.layers // 8 <= place.layer < 7 * place.layers // 8


def _ends_and_thirds(place: Place) -> bool:
    """Return whether a layer is in the first or the last eighth, or is a third one between."""
    return not _middle(place) or (place.layer - place.layers // 8) % 3 == 2


def _wide_groups(place: Place) -> bool:
    return place.group >= 4


def _four_experts_or_more(place: Place) -> bool:
    return place.experts >= 4


def _eight_experts(place: Place) -> bool:
    return place.experts == 8


def _falcon(place: Place) -> bool:
    return place.is_falcon


def _imatrix(place: Place) -> bool:
    return place.has_imatrix


def _not(where: _Where) -> _Where:
    return lambda place: not where(place)


def _both(one: _Where, other: _Where) -> _Where:
    return lambda place: one(place) and other(place)


@dataclass(frozen=True)
class Preset:
    file_type: int  # `general.file_type`
    default: str
    rules: _Rules = field(default_factory=dict)
    head: str = "q6_k"
    ends: str | None = None  # of the embedding and the head, whatever the rules say
    experts: str | None = None
    widens_attention: bool = True  # whether the rules for 8 experts and for 70B models apply
    also_needs_imatrix: tuple[str, ...] = ()  # besides `NEED_IMATRIX`

    def type_for(self, kind: str, place: Place) -> str:
        """Return the type of a matrix other than the head."""
        rules = self.rules.get(kind, ())
        name = next((name for name, where in rules if where(place)), self.default)
        if not self.widens_attention:
            return name
        if kind in ("attn_k", "attn_v") and _eight_experts(place):
            return "q8_0"
        return "q5_k" if kind == "attn_v" and place.is_70b and name in ("q3_k", "q4_k") else name


def _attn_output(otherwise: str | None = None) -> list[tuple[str, _Where]]:
    """Return the usual rules for `attn_output`, none of which applies to Falcon."""
    rules = [("q5_k", _eight_experts), *([(otherwise, _always)] if otherwise else [])]
    return [(name, _both(_not(_falcon), where)) for name, where in rules]


def _smallest(file_type: int, default: str, wider: str, attn_output: str) -> Preset:
    """Return one of the IQ1 and IQ2 presets, which share their rules."""
    rules: _Rules = {
        "token_embd": [(wider, _always)],
        "attn_v": [("q4_k", _wide_groups), ("q4_k", _four_experts_or_more), (wider, _always)],
        "attn_k": [("q4_k", _eight_experts)],
        "attn_output": [("q5_k", _eight_experts), (attn_output, _always)],
        "ffn_down": [(wider, _first_eighth_by_ordinal)],
    }
    return Preset(file_type, default, rules, head="q5_k", widens_attention=False)


_EARLY_WITH_IMATRIX = _both(_imatrix, _first_one_in(8))
_EARLY_WITHOUT_IMATRIX = _both(_not(_imatrix), _first_one_in(8))
_TERNARY: _Rules = {"token_embd": [("q4_k", _always)]}
_IQ4: _Rules = {
    "attn_v": [("q5_k", _wide_groups)],
    "attn_output": _attn_output(),
    "ffn_down": [("q5_k", _EARLY_WITHOUT_IMATRIX)],
}
PRESETS = {
    "f32": Preset(0, "f32"),
    "f16": Preset(1, "f16"),
    "bf16": Preset(32, "bf16"),
    "q1_0": Preset(40, "q1_0"),
    "q4_0": Preset(2, "q4_0", {"ffn_down": [("q4_1", _EARLY_WITH_IMATRIX)]}),
    "q4_1": Preset(3, "q4_1"),
    "q5_0": Preset(8, "q5_0", {"ffn_down": [("q5_1", _EARLY_WITH_IMATRIX)]}),
    "q5_1": Preset(9, "q5_1"),
    "q8_0": Preset(7, "q8_0", head="q8_0"),
    "q2_k_s": Preset(
        21,
        "q2_k",
        {"attn_v": [("q4_k", _wide_groups)], "ffn_down": [("q4_k", _first_one_in(8))]},
        also_needs_imatrix=("q2_k",),
    ),
    "q2_k": Preset(
        10,
        "q2_k",
        {
            "attn_v": [("q4_k", _wide_groups), ("q3_k", _always)],
            "attn_output": _attn_output("q3_k"),
            "ffn_down": [("q3_k", _always)],
        },
    ),
    "q3_k_s": Preset(11, "q3_k", {"attn_output": _attn_output()}),
    "q3_k_m": Preset(
        12,
        "q3_k",
        {
            "attn_v": [("q5_k", _first(2)), ("q4_k", _always)],
            "attn_output": _attn_output("q4_k"),
            "ffn_down": [
                ("q5_k", _first_one_in(16)),
                ("q4_k", _not(_falcon)),
                ("q4_k", _ends_and_thirds),
            ],
        },
    ),
    "q3_k_l": Preset(
        13,
        "q3_k",
        {
            "attn_v": [("q5_k", _always)],
            "attn_output": [("q4_k", _falcon), ("q5_k", _not(_eight_experts))],
            "ffn_down": [("q4_k", _falcon), ("q5_k", _always)],
        },
    ),
    "q4_k_s": Preset(
        14,
        "q4_k",
        {
            "attn_v": [("q5_k", _first(4))],
            "attn_output": _attn_output(),
            "ffn_down": [("q5_k", _both(_not(_falcon), _first_one_in(8)))],
        },
    ),
    "q4_k_m": Preset(
        15,
        "q4_k",
        {
            "attn_v": [("q6_k", _ends_and_thirds)],
            "attn_output": _attn_output(),
            "ffn_down": [
                ("q6_k", _both(_falcon, _first_one_in(16))),
                ("q5_k", _both(_falcon, _ends_and_thirds)),
                ("q6_k", _ends_and_thirds),
            ],
        },
    ),
    "q5_k_s": Preset(16, "q5_k"),
    "q5_k_m": Preset(
        17,
        "q5_k",
        {"attn_v": [("q6_k", _ends_and_thirds)], "ffn_down": [("q6_k", _ends_and_thirds)]},
    ),
    "q6_k": Preset(18, "q6_k"),
    "iq1_s": _smallest(24, "iq1_s", wider="q2_k", attn_output="iq2_xxs"),
    "iq1_m": _smallest(31, "iq1_m", wider="q2_k", attn_output="iq2_xxs"),
    "iq2_xxs": _smallest(19, "iq2_xxs", wider="q2_k", attn_output="iq2_xxs"),
    "iq2_xs": _smallest(20, "iq2_xs", wider="q2_k", attn_output="iq2_xs"),
    "iq2_s": _smallest(28, "iq2_xs", wider="iq3_s", attn_output="iq3_s"),
    "iq2_m": _smallest(29, "iq2_s", wider="iq3_s", attn_output="iq3_s"),
    "iq3_xxs": Preset(
        23,
        "iq3_xxs",
        {
            "token_embd": [("iq3_s", _always)],
            "attn_q": [("iq2_s", _always)],
            "attn_k": [("iq2_s", _always)],
            "attn_v": [("q4_k", _wide_groups), ("iq3_s", _not(_imatrix))],
            "attn_output": _attn_output("iq3_s"),
            "ffn_down": [("q4_k", _EARLY_WITHOUT_IMATRIX), ("q3_k", _not(_imatrix))],
        },
        head="q5_k",
    ),
    "iq3_xs": Preset(
        22,
        "iq3_s",
        {
            "attn_q": [("iq3_xxs", _always)],
            "attn_k": [("iq3_xxs", _always)],
            "attn_v": [("q4_k", _wide_groups)],
            "attn_output": _attn_output(),
            "ffn_gate": [("iq3_xxs", _middle)],
            "ffn_up": [("iq3_xxs", _middle)],
        },
    ),
    "iq3_s": Preset(
        26, "iq3_s", {"attn_v": [("q4_k", _wide_groups)], "attn_output": _attn_output()}
    ),
    "iq3_m": Preset(
        27,
        "iq3_s",
        {
            "attn_v": [("q4_k", _always)],
            "attn_output": _attn_output("q4_k"),
            "ffn_down": [
                ("q4_k", _first_one_in(8)),
                ("q4_k", _both(_eight_experts, _ends_and_thirds)),
            ],
        },
    ),
    "iq4_xs": Preset(30, "iq4_xs", _IQ4),
    "iq4_nl": Preset(25, "iq4_nl", _IQ4),
    "tq1_0": Preset(36, "tq1_0", _TERNARY),
    "tq2_0": Preset(37, "tq2_0", _TERNARY),
    "mxfp4_moe": Preset(38, "q8_0", head="q8_0", experts="mxfp4", widens_attention=False),
}
PRESETS |= {name: PRESETS[f"{name}_m"] for name in ("q3_k", "q4_k", "q5_k")}
PRESETS["mxfp4"] = PRESETS["mxfp4_moe"]
# Publishers make these with llama-quantize's --token-embedding-type and --output-tensor-type.
WITH_WIDE_ENDS = {
    "q2_k_l": "q2_k",
    "q3_k_xl": "q3_k_l",
    "q4_k_l": "q4_k_m",
    "q5_k_l": "q5_k_m",
    "q6_k_l": "q6_k",
}
PRESETS |= {name: replace(PRESETS[base], ends="q8_0") for name, base in WITH_WIDE_ENDS.items()}

# Without an importance matrix these ruin a model, so a preset gives them only to the embedding.
NEED_IMATRIX = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs")

# For rows that do not divide into a type's blocks.
FALLBACKS = {
    **dict.fromkeys((*NEED_IMATRIX, "iq3_s", "iq4_xs"), "iq4_nl"),
    **dict.fromkeys(("q1_0", "tq1_0", "tq2_0", "q2_k", "q3_k"), "q4_0"),
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
}

# The kind of a matrix other than the embedding and the head: the first whose text its name holds.
KINDS = {
    **dict.fromkeys(("attn_qkv.weight", "attn_kv_b.weight", "attn_v.weight"), "attn_v"),
    "attn_k.weight": "attn_k",
    "attn_q.weight": "attn_q",
    "attn_output.weight": "attn_output",
    "ffn_up": "ffn_up",
    "ffn_gate": "ffn_gate",
    "ffn_down": "ffn_down",
}

# A matrix stays as it is if its name holds one of these.
NEVER_QUANTIZED = (
    *("_norm.weight", "ffn_gate_inp.weight", "position_embd", "token_types.weight"),
    *("altup", "laurel", "per_layer_model_proj", "ssm_conv1d", "shortconv.conv.weight"),
    *("attn_rel_b.weight", ".rel_pos", ".patch_embd", ".patch_merger"),
    *("sam.pos_embd", "sam.neck.", "sam.net_"),
    *(f"time_mix_{letter}{digit}.weight" for letter in "wva" for digit in "012"),
    *(f"time_mix_{name}.weight" for name in ("g1", "g2", "first", "lerp_fused")),
    *("time_mix_decay_w1.weight", "time_mix_decay_w2.weight"),
)

# The same, in one architecture alone.
NEVER_QUANTIZED_IN = {
    "glm5-next": (
        *("indexer.", "attn_kv_a_mqa.", "attn_k_b.", "attn_v_b."),
        *("ssm_f_a.", "ssm_f_b.", "ssm_g_a.", "ssm_g_b.", "ssm_beta."),
    ),
    "qwen4exp": ("indexer.q_proj.", "indexer.k_proj."),
}
ALWAYS_Q8_0_IN = {
    "glm5-next": ("attn_q_a.", "attn_q_b.", "nextn.eh_proj."),
    "muse-spark": ("ffn_latent_", "attn_gate."),
}

DEPTH_OF_70B = {"llama": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}

# What `--fit` chooses from. The others never do better than one of these of their size.
FIT_TYPES = (
    *(*NEED_IMATRIX, "q2_k", "iq3_s", "q3_k", "iq4_xs", "iq4_nl", "q4_k"),
    *("q4_1", "q5_0", "q5_k", "q5_1", "q6_k", "q8_0"),
)
