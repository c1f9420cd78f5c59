"""`--quant`: the type that llama-quantize would give each tensor."""

import math
import re
from collections.abc import Iterable, Iterator

from refold.basics.errors import RefoldError, listed
from refold.containers.gguf.values import Metadata, scalar
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.traits import Trait
from refold.quantize.importance import mtp_layers
from refold.quantize.presets_table import (
    ALWAYS_Q8_0_IN,
    DEPTH_OF_70B,
    FALLBACKS,
    FIT_TYPES,
    KINDS,
    NEED_IMATRIX,
    NEVER_QUANTIZED,
    NEVER_QUANTIZED_IN,
    PRESETS,
    Place,
    Preset,
)
from refold.tensors.codec import BF16, F16, FLOATS, BlockCodec, Codec, float_named
from refold.tensors.codecs.ggml import block_size, codec_named, type_id
from refold.tensors.codecs.ggml.mxfp4 import GGML_MXFP4

QUANTS = tuple(PRESETS)

_HEAD = "output.weight"
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_WITHOUT_IMPORTANCE = "q4_k"  # for an MTP layer, which neither llama-imatrix nor calibration runs
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


def file_type(quant: str) -> int:
    return PRESETS[quant].file_type


def is_weight_matrix(entry: Entry) -> bool:
    """Whether llama.cpp may hold it in a type other than F32: not a norm, a bias or a router."""
    name = entry.name
    if entry.tensor.rows < 2 or (entry.keys and Trait.FLOAT32 in entry.traits):
        return False
    return name.endswith("weight") and not any(part in name for part in NEVER_QUANTIZED)


def choose_types(entries: Iterable[Entry], metadata: Metadata, job: Job) -> dict[str, Codec]:
    """Returns the type of each weight matrix among all of a file's entries, by name."""
    if job.options.quant is None:
        return {}
    preset, matrices = PRESETS[job.options.quant], list(filter(is_weight_matrix, entries))
    tied = all(entry.name != _HEAD for entry in matrices)
    floats = float_named(preset.default)
    architecture = str(scalar(metadata, "general.architecture"))
    spared = () if floats else NEVER_QUANTIZED_IN.get(architecture, ())
    matrices = [entry for entry in matrices if not any(text in entry.name for text in spared)]
    chosen: dict[str, Codec] = {}
    for entry, kind, place in _placed(matrices, _first_place(metadata, job.has_importance)):
        stored = entry.tensor.codec
        holds_weights = stored.quantized or stored in FLOATS
        if not holds_weights or (_is_stack(entry) and stored == GGML_MXFP4):
            chosen[entry.name] = stored
        elif floats:
            chosen[entry.name] = floats
        elif entry.name == _HEAD or (tied and kind == "token_embd"):
            head = "q8_0" if place.is_falcon else preset.head
            chosen[entry.name] = _fitting(entry, head, job, instead="q8_0")
        elif any(text in entry.name for text in ALWAYS_Q8_0_IN.get(architecture, ())):
            chosen[entry.name] = _fitting(entry, "q8_0", job)
        elif preset.experts and _is_stack(entry):
            chosen[entry.name] = _fitting(entry, preset.experts, job)
        else:
            chosen[entry.name] = _fitting(entry, preset.type_for(kind, place), job)
    if preset.experts and not any(map(_is_stack, matrices)):
        job.notes.add("warning", f"This model has no experts, so {job.options.quant} gives Q8_0")
    lacking = _find_unmeasured(matrices, chosen, preset, job)
    drafting = mtp_layers(entry.name for entry in matrices)
    if not job.rounding:
        _require_imatrix([entry.name for entry in lacking if _layer(entry) not in drafting], job)
    for entry in (entry for entry in lacking if _layer(entry) in drafting):
        chosen[entry.name] = _fitting(entry, _WITHOUT_IMPORTANCE, job)
        text = "An MTP layer has no importance, so these get a type that needs none"
        job.notes.add("info", text, entry.name)
    return chosen


def _find_unmeasured(
    matrices: list[Entry], chosen: dict[str, Codec], preset: Preset, job: Job
) -> list[Entry]:
    """Return those that llama-quantize refuses for want of an entry in the matrix."""
    return [
        entry
        for entry in matrices
        if chosen[entry.name].name.lower() in (*NEED_IMATRIX, *preset.also_needs_imatrix)
        and chosen[entry.name] != entry.tensor.codec
        and entry.name not in (_HEAD, *_EMBEDDINGS)
        and not (job.imatrix and job.imatrix.find(entry.name))
        and not (job.precision and job.precision.choose(entry))
    ]


def _require_imatrix(lacking: list[str], job: Job) -> None:
    if lacking and job.imatrix:
        raise RefoldError(
            f"--quant {job.options.quant} needs the importance of {listed(lacking, 3)}, which "
            f"{job.imatrix.file} lacks. Collect it on more text, or give those tensors a type "
            "such as q4_k with --precision."
        )
    if lacking:
        raise RefoldError(
            f"--quant {job.options.quant} needs an importance matrix. Give a text to "
            "--calibrate or a matrix to --imatrix, or choose a type such as q2_k or iq3_s."
        )


def _kind(name: str) -> str:
    if name in _EMBEDDINGS:
        return "token_embd"
    return next((kind for text, kind in KINDS.items() if text in name), "other")


def _is_stack(entry: Entry) -> bool:
    return math.prod(entry.tensor.shape[:-2]) > 1


def _layer(entry: Entry) -> int:
    match = _LAYER.match(entry.name)
    return int(match[1]) if match else -1


def _placed(matrices: list[Entry], first: Place) -> Iterator[tuple[Entry, str, Place]]:
    """llama-quantize counts tensors of a kind, which differs from the layer if some have none."""
    by_kind: dict[str, list[Entry]] = {}
    for entry in matrices:
        by_kind.setdefault(_kind(entry.name), []).append(entry)
    for kind, alike in by_kind.items():
        layers = len(alike) if kind == "attn_v" else first.layers
        for ordinal, entry in enumerate(sorted(alike, key=lambda e: (_layer(e), e.name))):
            layer = _layer(entry) if kind.startswith("ffn_") and first.experts > 1 else ordinal
            yield entry, kind, first._replace(ordinal=ordinal, layer=layer, layers=layers)


def _first_place(metadata: Metadata, has_imatrix: bool) -> Place:
    name = str(scalar(metadata, "general.architecture"))
    keys = ("block_count", "attention.head_count", "attention.head_count_kv", "expert_count")
    layers, heads, groups, experts = (_count(metadata, f"{name}.{key}") for key in keys)
    start, end, passes = (_count(metadata, f"{name}.loop.{k}") for k in ("start", "end", "count"))
    layers += (end - start) * (passes - 1)  # llama-quantize counts a looped layer for each pass
    groups = groups if f"{name}.{keys[2]}" in metadata else heads
    is_65b = name == "llama" and heads == groups
    is_70b = layers == DEPTH_OF_70B.get(name) and not is_65b
    group = heads // groups if groups else 0
    return Place(0, 0, layers, group, experts, is_70b, name == "falcon", has_imatrix)


def _count(metadata: Metadata, key: str) -> int:
    """The first layer's, where each has its own. 0 if there is none."""
    value = metadata[key].plain if key in metadata else 0
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, int) else 0


def _fitting(entry: Entry, wanted: str, job: Job, instead: str | None = None) -> Codec:
    """The wanted type, or the one that stands in for it when rows do not divide into its blocks."""
    cols, codec = entry.tensor.cols, _block_codec(wanted)
    if codec.fits(cols):
        return codec
    smaller = _block_codec(instead or FALLBACKS.get(wanted, wanted))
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


def fit_candidates(entry: Entry, has_importance: bool) -> list[Codec]:
    """Returns the types among which `--fit` may choose for a GGUF's tensor, the widest last."""
    tensor = entry.tensor
    holds_weights = tensor.codec.quantized or tensor.codec in FLOATS
    if not (holds_weights and is_weight_matrix(entry)) or Trait.FLOAT32 in entry.traits:
        return []
    names = [name for name in FIT_TYPES if has_importance or name not in NEED_IMATRIX]
    types: list[Codec] = [codec for codec in map(_block_codec, names) if codec.fits(tensor.cols)]
    if type_id(tensor.codec) is not None and tensor.planes() is not None:
        # No other type can hold it better than the one that it has.
        return [*(codec for codec in types if _bits(codec) < _bits(tensor.codec)), tensor.codec]
    return [*types, tensor.codec] if tensor.codec in (F16, BF16) else [*types, F16, BF16]


def _bits(codec: Codec) -> float:
    values, size = block_size(codec)
    return 8 * size / values
