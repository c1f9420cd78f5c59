"""`--quant`: the type that llama-quantize would give each tensor."""

import math
import re
from collections.abc import Collection, Iterable, Iterator

from refold.basics.errors import RefoldError, listed
from refold.containers.gguf.values import Metadata, scalar
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.traits import Trait
from refold.quantize.ggml_matrices import (
    fall_back,
    fits,
    ggml_codec,
    holds_weights,
    is_weight_matrix,
)
from refold.quantize.importance import mtp_layers
from refold.quantize.presets_table import (
    ALWAYS_Q8_0_IN,
    DEPTH_OF_70B,
    FIT_TYPES,
    KINDS,
    NEED_IMATRIX,
    NEVER_QUANTIZED_IN,
    PRESETS,
    Place,
)
from refold.quantize.recipes import Recipe
from refold.tensors.codec import BF16, F16, Codec, float_named
from refold.tensors.codecs.ggml import block_size, type_id
from refold.tensors.codecs.ggml.mxfp4 import GGML_MXFP4
from refold.tensors.notes import Notes

QUANTS = tuple(PRESETS)

_HEAD = "output.weight"
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_WITHOUT_IMPORTANCE = "q4_k"  # for an MTP layer, which neither llama-imatrix nor calibration runs
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


def file_type(quant: str) -> int:
    return PRESETS[quant].file_type


def choose_types(entries: Iterable[Entry], metadata: Metadata, job: Job) -> dict[str, Codec]:
    """Return the preset's type for each weight matrix among a file's entries, by name."""
    matrices = list(filter(is_weight_matrix, entries))
    by_recipe = _follow_recipe(matrices, job)
    if job.options.quant is None:
        return {}
    preset = PRESETS[job.options.quant]
    tied = all(entry.name != _HEAD for entry in matrices)
    floats = float_named(preset.default)
    architecture = str(scalar(metadata, "general.architecture"))
    spared = () if floats else NEVER_QUANTIZED_IN.get(architecture, ())
    matrices = [entry for entry in matrices if not any(text in entry.name for text in spared)]
    chosen: dict[str, Codec] = {}
    first = _first_place(metadata, job.has_importance)
    for entry, kind, place in _find_places(matrices, first, uncounted=by_recipe):
        stored = entry.tensor.codec
        if not holds_weights(stored) or (_is_stack(entry) and stored == GGML_MXFP4):
            chosen[entry.name] = stored
        elif floats:
            chosen[entry.name] = floats
        elif preset.ends and (entry.name == _HEAD or kind == "token_embd"):
            chosen[entry.name] = _fit_rows(entry, preset.ends, job)
        elif entry.name == _HEAD or (tied and kind == "token_embd"):
            head = "q8_0" if place.is_falcon else preset.head
            chosen[entry.name] = _fit_rows(entry, head, job, instead="q8_0")
        elif any(text in entry.name for text in ALWAYS_Q8_0_IN.get(architecture, ())):
            chosen[entry.name] = _fit_rows(entry, "q8_0", job)
        elif preset.experts and _is_stack(entry):
            chosen[entry.name] = _fit_rows(entry, preset.experts, job)
        else:
            chosen[entry.name] = _fit_rows(entry, preset.type_for(kind, place), job)
    if preset.experts and not any(map(_is_stack, matrices)):
        job.notes.add("warning", f"This model has no experts, so {job.options.quant} gives Q8_0")
    free = [entry for entry in matrices if not (job.precision and job.precision.choose(entry))]
    lacking = _find_unmeasured(free, chosen, preset.also_needs_imatrix, job)
    drafting = mtp_layers(entry.name for entry in matrices)
    in_main = [entry for entry in lacking if _layer(entry) not in drafting]
    _require_imatrix(in_main, f"--quant {job.options.quant}", job)
    for entry in (entry for entry in lacking if _layer(entry) in drafting):
        chosen[entry.name] = _fit_rows(entry, _WITHOUT_IMPORTANCE, job)
        text = "An MTP layer has no importance, so these get a type that needs none"
        job.notes.add("info", text, entry.name)
    return chosen


def _follow_recipe(matrices: list[Entry], job: Job) -> dict[str, Codec]:
    """Return the types that another GGUF or llama-quantize's patterns give, if the job has them."""
    if not isinstance(recipe := job.precision, Recipe):
        return {}
    recipe.check(matrices, job)
    types = {entry.name: codec for entry in matrices if (codec := recipe.choose(entry))}
    ruled = [entry for entry in matrices if entry.name in types]
    also = PRESETS[job.options.quant].also_needs_imatrix if job.options.quant else ()
    _require_imatrix(_find_unmeasured(ruled, types, also, job), recipe.file, job)
    return types


def _find_unmeasured(
    matrices: list[Entry], chosen: dict[str, Codec], also_needing: tuple[str, ...], job: Job
) -> list[Entry]:
    """Return those that llama-quantize refuses for want of an entry in the matrix."""
    return [
        entry
        for entry in matrices
        if chosen[entry.name].name.lower() in (*NEED_IMATRIX, *also_needing)
        and chosen[entry.name] != entry.tensor.codec
        and entry.name not in (_HEAD, *_EMBEDDINGS)
        and not (job.imatrix and job.imatrix.find(entry.name))
    ]


def _require_imatrix(lacking: list[Entry], chooser: str, job: Job) -> None:
    if not lacking or job.rounding:
        return
    if job.imatrix:
        raise RefoldError(
            f"{chooser} needs the importance of {listed((e.name for e in lacking), 3)}, which "
            f"{job.imatrix.file} lacks. Collect it on more text, or give those tensors a type "
            "such as q4_k with --precision."
        )
    raise RefoldError(
        f"{chooser} needs an importance matrix. Give a text to --calibrate or a matrix to "
        "--imatrix, or choose a type such as q2_k or iq3_s."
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


def _find_places(
    matrices: list[Entry], first: Place, uncounted: Collection[str]
) -> Iterator[tuple[Entry, str, Place]]:
    """Yield each matrix with its kind and its place.

    llama-quantize counts the tensors of a kind, and not those that a pattern has taken. That
    differs from the layer if some have none.
    """
    by_kind: dict[str, list[Entry]] = {}
    for entry in matrices:
        by_kind.setdefault(_kind(entry.name), []).append(entry)
    for kind, alike in by_kind.items():
        layers, ordinal = len(alike) if kind == "attn_v" else first.layers, 0
        for entry in sorted(alike, key=lambda e: (_layer(e), e.name)):
            layer = _layer(entry) if kind.startswith("ffn_") and first.experts > 1 else ordinal
            yield entry, kind, first._replace(ordinal=ordinal, layer=layer, layers=layers)
            ordinal += entry.name not in uncounted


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
    """Return a count: the first layer's where each has its own, and 0 if there is none."""
    value = metadata[key].plain if key in metadata else 0
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, int) else 0


def _fit_rows(entry: Entry, wanted: str, job: Job, instead: str | None = None) -> Codec:
    """Return the wanted type or its fallback, which is reported unless a rule overrides it."""
    overridden = job.precision and job.precision.choose(entry)
    return fall_back(entry, ggml_codec(wanted), Notes() if overridden else job.notes, instead)


def fit_candidates(entry: Entry, has_importance: bool) -> list[Codec]:
    """Return the types among which `--fit` may choose for a GGUF's tensor, the widest last."""
    tensor = entry.tensor
    is_free = holds_weights(tensor.codec) and is_weight_matrix(entry)
    if not is_free or Trait.FLOAT32 in entry.traits:
        return []
    names = [name for name in FIT_TYPES if has_importance or name not in NEED_IMATRIX]
    types = [codec for codec in map(ggml_codec, names) if fits(codec, tensor.cols)]
    if type_id(tensor.codec) is not None and tensor.planes() is not None:
        # No other type can hold it better than the one that it has.
        return [*(codec for codec in types if _bits(codec) < _bits(tensor.codec)), tensor.codec]
    return [*types, tensor.codec] if tensor.codec in (F16, BF16) else [*types, F16, BF16]


def _bits(codec: Codec) -> float:
    values, size = block_size(codec)
    return 8 * size / values
