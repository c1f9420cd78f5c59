"""From a model to a GGUF's metadata and typed tensors."""

from collections import Counter
from dataclasses import replace

from refold.basics.errors import RefoldError, listed
from refold.containers.gguf.file import Gguf
from refold.containers.gguf.keys import ARCHITECTURE, FILE_TYPE, NAME, TYPE, all_typed
from refold.containers.gguf.values import Metadata, scalar
from refold.layouts.common.folding import fold
from refold.layouts.gguf import heads, pooling, rope, scale_tensors
from refold.layouts.gguf.hyperparameters import EMBEDDING, KEPT, write_config
from refold.layouts.gguf.identifying import stored_architecture
from refold.layouts.gguf.metadata import with_settings
from refold.layouts.gguf.reading import GgufOrigin, factors_in_file
from refold.layouts.gguf.stored_forms import as_stored
from refold.model.cards.gguf_keys import with_card_keys
from refold.model.cards.names import Size
from refold.model.job import Job
from refold.model.mapping.assembly import (
    Entry,
    disassemble,
    require_no_strays,
    require_roles_only,
    with_the_rest,
)
from refold.model.mapping.recoded import note_losses
from refold.model.mapping.widening import as_wide_as_stored
from refold.model.model import Model
from refold.model.options import Options
from refold.model.parts.decoder import CAUSAL
from refold.model.parts.heads import SCORE
from refold.model.roles import BIAS, HEAD
from refold.model.traits import Trait
from refold.quantize import drift, presets
from refold.quantize.ggml_matrices import is_weight_matrix
from refold.quantize.policy import Holds, TypePolicy
from refold.quantize.recipes import Recipe
from refold.spellings.gguf.architectures import HEADLESS, MTP_COUNT, Architecture, architecture_of
from refold.spellings.gguf.keys import PRE_TOKENIZER, TOKEN_TYPE_COUNT
from refold.spellings.heads import ending_of
from refold.tensors.codec import F32, F64, Codec
from refold.tensors.codecs import ggml
from refold.tensors.codecs.mxfp4 import MXFP4
from refold.tensors.tensor import Tensor, Tensors
from refold.tokenizers.keys import TOKENS
from refold.tokenizers.side_files import has_tokenizer
from refold.tokenizers.special_ids import overridden_ids
from refold.tokenizers.to_gguf import resize_token_lists, tokenizer_metadata

_QUANTIZATION_VERSION = {"general.quantization_version": 2}


def ggml_holds(codec: Codec) -> bool:
    return ggml.type_id(codec) is not None


def weights_and_config(
    model: Model, job: Job, layout: str = "gguf", holds: Holds = ggml_holds
) -> Gguf:
    source = _origin(model).gguf
    one_label = heads.needs_second_label(model)
    if one_label:
        model = heads.with_second_label(model, source)
    gguf, entries = _copy(model, source, layout, job) if source else _fresh(model, layout, job)
    if one_label:
        gguf = replace(gguf, metadata=gguf.metadata | all_typed({heads.ONE_LABEL: True}))
    named = {entry.name: entry.tensor for entry in entries}
    if architecture := model.family and stored_architecture(gguf.metadata, named):
        gguf, entries = as_stored(architecture, model, gguf, entries, job.reads_values)
    policy = TypePolicy(model, job, layout, holds)
    chosen = presets.choose_types(entries, gguf.metadata, job)
    tensors = {
        e.name: _give_type(e, chosen.get(e.name), policy, source is not None) for e in entries
    }
    metadata = gguf.metadata
    if not source or job.options.lora:
        metadata = with_card_keys(metadata, model.card, _size(model))
    if not source or any(tensors[e.name].codec != e.tensor.codec for e in entries):
        metadata = metadata | all_typed(
            _QUANTIZATION_VERSION | {FILE_TYPE: _file_type(tensors, job)}
        )
    if job.imatrix:
        metadata = job.imatrix.marking(metadata)
    if job.is_calibrated:
        metadata = metadata | all_typed({drift.GGUF_KEY: True})
    return replace(gguf, metadata=metadata, tensors=tensors)


def with_tokenizer(gguf: Gguf, model: Model, job: Job) -> Gguf:
    """Add the tokenizer's keys. That takes time, and the tensors do not depend on it."""
    metadata = gguf.metadata
    if model.family and _needs_tokenizer(metadata, model, job.options):
        rows, pre = architecture_of(model).count_tokens(model), _preferred_pre_tokenizer(model)
        if TOKENS in metadata:
            metadata = {key: value for key, value in metadata.items() if "tokenizer" not in key}
        metadata = metadata | tokenizer_metadata(
            model.files,
            model.config,
            rows,
            job.notes,
            job.options.set,
            pre,
            scalar(metadata, NAME, ""),
        )
        if TOKEN_TYPE_COUNT in architecture_of(model).spelling.keys:
            metadata |= all_typed({TOKEN_TYPE_COUNT: model.facts.get("type_vocab_size", 1)})
    elif model.family:
        metadata = _with_sizes(metadata, model)
    metadata = metadata | all_typed(overridden_ids(job.options.set))
    result = replace(gguf, metadata=with_settings(metadata, job.options))
    if job.options.set:
        from refold.layouts.gguf.edit_checks import check_edits

        check_edits(result, metadata, job)
    return result


def _with_sizes(metadata: Metadata, model: Model) -> Metadata:
    """Return a copy's keys with the sizes that `--set` or an adapter has given its tables."""
    source, types = _origin(model).gguf, model.facts.get("type_vocab_size")
    if types and scalar(metadata, TOKEN_TYPE_COUNT, types) != types:
        metadata = metadata | all_typed({TOKEN_TYPE_COUNT: types})
    if source and _is_resized(model, source):
        metadata = metadata | resize_token_lists(metadata, model.facts["vocab_size"])
    return metadata


def _preferred_pre_tokenizer(model: Model) -> str | None:
    key = architecture_of(model).config.rows.get(PRE_TOKENIZER)
    return key.default if key else None


def _size(model: Model) -> Size:
    routed = model.family.roles_with(Trait.EXPERT) if model.family else set()
    keys = [key for key in model.tensors if key.role in routed]
    experts = len({key.expert for key in keys})
    return Size(model.parameters, experts, sum(model.tensors[key].size for key in keys))


def _origin(model: Model) -> GgufOrigin:
    return model.origin if isinstance(model.origin, GgufOrigin) else GgufOrigin()


def _needs_tokenizer(metadata: Metadata, model: Model, options: Options) -> bool:
    """Return whether to write a tokenizer. A copy keeps its own, unless an adapter changed it."""
    origin = _origin(model)
    if origin.gguf is None or TOKENS not in metadata:
        return origin.gguf is None or has_tokenizer(model.files)
    replaced = any(model.files.get(name) is not blob for name, blob in origin.files.items())
    changed = replaced or _is_resized(model, origin.gguf)
    return bool(options.lora) and changed and has_tokenizer(model.files)


def _is_resized(model: Model, source: Gguf) -> bool:
    return (
        EMBEDDING in source.tensors and source.tensors[EMBEDDING].rows != model.facts["vocab_size"]
    )


def _fresh(model: Model, layout: str, job: Job) -> tuple[Gguf, list[Entry]]:
    family = require_roles_only(model, layout)
    architecture = architecture_of(model)
    entries, keys = _restate_model(architecture, model, layout, job)
    note_losses(architecture.spelling, job.notes)
    if family.norm_offset:
        text = "to norms, as llama.cpp needs. In F32 that rounds only values very near zero"
        job.notes.add("info", f"Added {family.norm_offset:g} {text}")
    depth, stopped = family.tower.mtp_depth, architecture.spelling.mtp_stops
    if stopped and model.facts[str(depth)]:
        remedy = f"For {stopped}, which does not load them, give --set {depth}=0."
        job.notes.add("info", f"Kept the MTP layers, with which llama.cpp drafts. {remedy}")
    general = all_typed({ARCHITECTURE: architecture.name, TYPE: "model"})
    keys |= pooling.pooling_keys(model, architecture)
    return Gguf(general | keys, {}), [*entries, *pooling.module_entries(model)]


def _restate_model(
    architecture: Architecture, model: Model, layout: str, job: Job
) -> tuple[list[Entry], Metadata]:
    """Return every tensor that the config implies, and the keys that state that config."""
    _require_loadable(architecture, model, job.reads_values)
    stored = model.with_head() if architecture.spelling.head == "stored" else model
    [entries] = disassemble(stored, architecture.table, layout)
    tensors = {entry.name: entry.tensor for entry in entries}
    translated = replace(model, untranslated={})  # a copy keeps those keys as they are
    config = write_config(architecture, translated, tensors, layout, job.notes)
    if config.factors:
        [entries] = disassemble(fold(stored, config.factors), architecture.table, layout)
    entries += heads.stand_in_head(model, architecture)
    return [*(Entry(name, t) for name, t in config.tensors.items()), *entries], config.keys


def _require_loadable(architecture: Architecture, model: Model, reads_values: bool) -> None:
    spelling, kind = architecture.spelling, f"llama.cpp's {architecture.name} architecture"
    biased = {key.role for key in model.tensors if key.part == BIAS}
    loaded = {*spelling.biases.split(), *architecture.family.required_biases}
    if unloaded := sorted(biased - loaded):
        raise RefoldError(f"{kind} has no bias on {listed(unloaded)}, and this model has one.")
    if spelling.head == "tied" and HEAD in model.tensors and reads_values:
        raise RefoldError(
            f"{kind} always uses the embedding as its head, and this model's differs."
        )
    if model.maths.get(CAUSAL) is False and not architecture.looks_ahead(
        model.maths.get("sliding_window")
    ):
        raise RefoldError(
            f"{kind} does not attend to later tokens as this model does, whose {CAUSAL} is false."
        )


def _copy(model: Model, source: Gguf, layout: str, job: Job) -> tuple[Gguf, list[Entry]]:
    """Return the source's keys, names and order, with whatever `--set` and `--lora` changed."""
    entries: list[Entry] = []
    metadata, keeps_buffers = source.metadata, True
    if architecture := model.family and stored_architecture(metadata, source.tensors):
        if new_head := _has_new_head(model, architecture, source):
            architecture = architecture_of(model)
            stale = (HEADLESS, heads.ONE_LABEL, pooling.KEPT)
            metadata = {key: value for key, value in metadata.items() if key not in stale}
            metadata |= pooling.pooling_keys(model, architecture)
        if model.towers:
            require_roles_only(model, layout)
        if job.options.lora:  # what a merge adds has transformers' names
            require_no_strays(model, model.extras.keys() - set(model.strays), layout)
            _require_loadable(architecture, model, job.reads_values)
        model = as_wide_as_stored(model)
        stored = model.with_head() if model.origin.stored_head else model
        if new_head or job.fact_overrides or job.options.layers or _is_resized(model, source):
            if architecture.family is not model.family:  # the file is that of a close kin
                architecture = architecture_of(model)
            entries, keys = _restate_model(architecture, model, layout, job)
            metadata, keeps_buffers = _without_scaling(metadata, architecture, keys) | keys, False
        else:
            table = architecture.table_for(source.tensors, model)
            folded = fold(stored, factors_in_file(metadata, model))
            [entries] = disassemble(folded, table, layout)
            entries = scale_tensors.divide_entries(entries, model.buffers, job.reads_values)
    places = {name: place for place, name in enumerate(source.tensors)}
    entries = with_the_rest([*entries, *pooling.module_entries(model)], model, keeps_buffers)
    entries.sort(key=lambda entry: places.get(entry.name, -1))
    return replace(source, metadata=metadata), entries


def _has_new_head(model: Model, stored_as: Architecture, source: Gguf) -> bool:
    """Return whether an adapter brought a classifier, or one with another number of labels."""
    if SCORE not in model.tensors:
        return False
    scores = source.tensors.get(heads.SCORES)
    same_kind = ending_of(stored_as.family) == ending_of(model.known_family)
    return not (same_kind and scores and scores.rows == model.tensors[SCORE].rows)


def _without_scaling(metadata: Metadata, architecture: Architecture, new: Metadata) -> Metadata:
    """Leave out the keys whose absence means something, unless the new ones have them."""
    stale = (
        KEPT,
        *(
            f"{architecture.name}.{key}"
            for key in (rope.PREFIX, MTP_COUNT, *architecture.spelling.keys)
        ),
    )
    return {key: v for key, v in metadata.items() if key in new or not key.startswith(stale)}


def _give_type(entry: Entry, preset: Codec | None, policy: TypePolicy, copying: bool) -> Tensor:
    """Give a tensor its type. llama.cpp takes norms, biases and routers in F32, and no F64."""
    codec = entry.tensor.codec
    if not is_weight_matrix(entry):
        usual, rules = codec if copying else F32, policy.job.precision
        return policy.store(entry, rules.choose_fixed(entry, usual) if rules else usual)
    too_wide = codec == F64 and not (copying or policy.job.options.dtype)
    return policy.apply(entry, preset or (F32 if too_wide else None))


def _file_type(tensors: Tensors, job: Job) -> int | None:
    if isinstance(job.precision, Recipe) and job.precision.file_type is not None:
        return job.precision.file_type
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.codec.name.lower()] += tensor.size
    quant = job.options.quant
    if MXFP4.name.lower() in sizes and quant in (None, "f32", "f16", "bf16"):
        quant = "mxfp4_moe"
    quant = quant or max(sizes, key=sizes.__getitem__, default=None)
    return presets.file_type(quant) if quant in presets.QUANTS else None
