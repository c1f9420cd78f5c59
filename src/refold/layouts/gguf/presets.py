"""`--quant`: the type that llama-quantize gives each tensor when it has no importance matrix."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from refold.codecs.ggml import codec_named
from refold.codecs.ggml.encoders.mxfp4 import GGML_MXFP4
from refold.layouts.assembly import Entry
from refold.layouts.job import Job
from refold.lazy.codec import F16, BlockCodec, Codec, float_named
from refold.model.model import Model


class _Place(NamedTuple):
    """Where a tensor lies, in what kind of model."""

    layer: int
    layers: int
    group: int  # query heads for each key/value head
    experts: int
    is_70b: bool


_Where = Callable[[_Place], bool]
_Rules = Mapping[str, Sequence[tuple[str, _Where]]]  # by kind of tensor; the first that holds wins


def _always(place: _Place) -> bool:
    return True


def _first(count: int) -> _Where:
    return lambda place: place.layer < count


def _first_one_in(parts: int) -> _Where:
    return lambda place: place.layer < place.layers // parts


def _ends_and_thirds(place: _Place) -> bool:
    """The first and the last eighth of the layers, and every third one between."""
    start, stop = place.layers // 8, 7 * place.layers // 8
    return not start <= place.layer < stop or (place.layer - start) % 3 == 2


def _wide_groups(place: _Place) -> bool:
    return place.group >= 4


def _eight_experts(place: _Place) -> bool:
    return place.experts == 8


def _not_eight_experts(place: _Place) -> bool:
    return place.experts != 8


@dataclass(frozen=True)
class _Preset:
    file_type: int  # `general.file_type`
    default: str
    rules: _Rules = field(default_factory=dict)
    head: str = "q6_k"
    experts: str | None = None


_MIXTRAL_OUTPUT = ("q5_k", _eight_experts)
_TERNARY: _Rules = {"token_embd": [("q4_k", _always)]}
_MEDIUM: _Rules = {"attn_v": [("q6_k", _ends_and_thirds)], "ffn_down": [("q6_k", _ends_and_thirds)]}
_PRESETS = {
    "f32": _Preset(0, "f32"),
    "f16": _Preset(1, "f16"),
    "bf16": _Preset(32, "bf16"),
    "q4_0": _Preset(2, "q4_0"),
    "q4_1": _Preset(3, "q4_1"),
    "q5_0": _Preset(8, "q5_0"),
    "q5_1": _Preset(9, "q5_1"),
    "q8_0": _Preset(7, "q8_0", head="q8_0"),
    "q2_k": _Preset(
        10,
        "q2_k",
        {
            "attn_v": [("q4_k", _wide_groups), ("q3_k", _always)],
            "attn_output": [_MIXTRAL_OUTPUT, ("q3_k", _always)],
            "ffn_down": [("q3_k", _always)],
        },
    ),
    "q3_k_s": _Preset(11, "q3_k", {"attn_output": [_MIXTRAL_OUTPUT]}),
    "q3_k_m": _Preset(
        12,
        "q3_k",
        {
            "attn_v": [("q5_k", _first(2)), ("q4_k", _always)],
            "attn_output": [_MIXTRAL_OUTPUT, ("q4_k", _always)],
            "ffn_down": [("q5_k", _first_one_in(16)), ("q4_k", _always)],
        },
    ),
    "q3_k_l": _Preset(
        13,
        "q3_k",
        {
            "attn_v": [("q5_k", _always)],
            "attn_output": [("q5_k", _not_eight_experts)],
            "ffn_down": [("q5_k", _always)],
        },
    ),
    "q4_k_s": _Preset(
        14,
        "q4_k",
        {
            "attn_v": [("q5_k", _first(4))],
            "attn_output": [_MIXTRAL_OUTPUT],
            "ffn_down": [("q5_k", _first_one_in(8))],
        },
    ),
    "q4_k_m": _Preset(15, "q4_k", {**_MEDIUM, "attn_output": [_MIXTRAL_OUTPUT]}),
    "q5_k_s": _Preset(16, "q5_k"),
    "q5_k_m": _Preset(17, "q5_k", _MEDIUM),
    "q6_k": _Preset(18, "q6_k"),
    "tq1_0": _Preset(36, "tq1_0", _TERNARY),
    "tq2_0": _Preset(37, "tq2_0", _TERNARY),
    "mxfp4_moe": _Preset(38, "q8_0", head="q8_0", experts="mxfp4"),
}
_PRESETS |= {name: _PRESETS[f"{name}_m"] for name in ("q3_k", "q4_k", "q5_k")}
_PRESETS["mxfp4"] = _PRESETS["mxfp4_moe"]
QUANTS = tuple(_PRESETS)

_IMPORTANCE = "llama.cpp {} an importance matrix, which refold does not take. Use {}, or {}."
_ELSEWHERE = "give a --quant bf16 file to llama-quantize"
REFUSED_QUANTS = {  # with the reason
    name: _IMPORTANCE.format(verb, nearest, _ELSEWHERE)
    for names, verb, nearest in (
        ("iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq2_m q2_k_s", "makes it from", "q2_k"),
        ("iq3_xxs iq3_xs", "makes it from", "q3_k_s"),
        ("iq3_s iq3_m", "makes it best with", "q3_k_m"),
        ("iq4_nl iq4_xs", "makes it best with", "q4_k_s"),
    )
    for name in names.split()
}

# For rows that do not divide into blocks of 256. Those that do not divide by 32 either get F16.
_FALLBACKS = {
    "tq1_0": "q4_0",
    "tq2_0": "q4_0",
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
}
_SAME_KIND = {"attn_qkv": "attn_v", "ffn_down_exps": "ffn_down"}
_HEAD, _EMBEDDING = "output.weight", "token_embd.weight"


def file_type(quant: str) -> int:
    return _PRESETS[quant].file_type


def choose_types(entries: Iterable[Entry], model: Model, job: Job) -> dict[str, Codec]:
    """The type of each matrix of weights, by name. Norms, biases and routers are left out."""
    if job.options.quant is None:
        return {}
    preset, place = _PRESETS[job.options.quant], _model_place(model)
    matrices = {entry.name: entry for entry in entries if _is_quantized(entry)}
    head = _HEAD if _HEAD in matrices else _EMBEDDING
    chosen: dict[str, Codec] = {}
    for name, entry in matrices.items():
        if _is_stack(entry) and entry.tensor.codec == GGML_MXFP4:
            chosen[name] = entry.tensor.codec
        elif floats := float_named(preset.default):
            chosen[name] = floats
        else:
            wanted = preset.head if name == head else _wanted(entry, preset, place)
            chosen[name] = _fitting(entry, wanted, job)
    if preset.experts and not any(map(_is_stack, matrices.values())):
        job.notes.add("warning", f"This model has no experts, so {job.options.quant} gives Q8_0")
    return chosen


def _is_quantized(entry: Entry) -> bool:
    kept = entry.name.endswith(("_norm.weight", "ffn_gate_inp.weight"))
    return entry.tensor.rows > 1 and entry.name.endswith("weight") and not kept


def _is_stack(entry: Entry) -> bool:
    return math.prod(entry.tensor.shape[:-2]) > 1


def _model_place(model: Model) -> _Place:
    facts = model.facts
    group = facts["num_attention_heads"] // facts["num_key_value_heads"]
    # llama.cpp tells a 70B model by its depth, in two of its architectures.
    family = model.known_family.name
    is_70b = model.layers == 80 and (
        family == "qwen2" or (family in ("llama", "mistral", "mixtral") and group > 1)
    )
    return _Place(0, model.layers, group, facts["num_local_experts"], is_70b)


def _wanted(entry: Entry, preset: _Preset, place: _Place) -> str:
    if preset.experts and _is_stack(entry):
        return preset.experts
    *block, kind, _ = entry.name.split(".")
    kind = _SAME_KIND.get(kind, kind)
    if kind in ("attn_k", "attn_v") and _eight_experts(place):
        return "q8_0"
    place = place._replace(layer=int(block[1]) if block else 0)
    wanted = next((to for to, where in preset.rules.get(kind, ()) if where(place)), preset.default)
    if kind == "attn_v" and place.is_70b and wanted in ("q3_k", "q4_k"):
        return "q5_k"
    return wanted


def _fitting(entry: Entry, wanted: str, job: Job) -> Codec:
    """The wanted type, or the one that stands in for it when rows do not divide into its blocks."""
    cols, codec = entry.tensor.cols, _block_codec(wanted)
    if codec.fits(cols):
        return codec
    smaller = _block_codec(_FALLBACKS.get(wanted, wanted))
    fallback = smaller if smaller.fits(cols) else F16
    if not (job.precision and job.precision.choose(entry)):
        job.notes.add(
            "warning",
            f"Fell back from {codec.name} to {fallback.name}, since rows of {cols} values do not "
            f"divide into blocks of {codec.block(1)}",
            entry.name,
        )
    return fallback


def _block_codec(name: str) -> BlockCodec:
    codec = GGML_MXFP4 if name == "mxfp4" else codec_named(name)
    assert isinstance(codec, BlockCodec)
    return codec
