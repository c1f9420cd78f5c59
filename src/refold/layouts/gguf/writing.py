"""From a model to a GGUF's metadata and typed tensors."""

from collections import Counter
from dataclasses import replace

from refold.codecs import ggml
from refold.codecs.mxfp4 import MXFP4
from refold.containers.gguf.file import Gguf
from refold.containers.gguf.keys import ARCHITECTURE, FILE_TYPE, NAME, TYPE, all_typed
from refold.containers.gguf.values import Metadata, scalar
from refold.errors import RefoldError, listed
from refold.job import Job
from refold.layouts.gguf import rope
from refold.layouts.gguf.architectures import Architecture, architecture_of
from refold.layouts.gguf.hyperparameters import KEPT, stored_architecture, write_config
from refold.layouts.gguf.metadata import with_settings
from refold.lazy.codec import F32, F64, Codec
from refold.lazy.computed import Cast
from refold.lazy.tensor import Tensor, Tensors
from refold.mapping.assembly import Entry, disassemble, require_roles_only
from refold.model.model import Model
from refold.model.roles import BIAS, HEAD, Key
from refold.quantize import presets
from refold.quantize.policy import Holds, TypePolicy
from refold.side_files import has_tokenizer
from refold.tokenizers.keys import TOKENS
from refold.tokenizers.special_ids import overridden_ids
from refold.tokenizers.to_gguf import tokenizer_metadata

_QUANTIZATION_VERSION = {"general.quantization_version": 2}


def ggml_holds(codec: Codec) -> bool:
    return ggml.type_id(codec) is not None


def weights_and_config(
    model: Model, job: Job, layout: str = "gguf", holds: Holds = ggml_holds
) -> Gguf:
    source = _source(model)
    gguf, entries = _copy(model, source, layout, job) if source else _fresh(model, layout, job)
    policy = TypePolicy(model, job, layout, holds)
    chosen = presets.choose_types(entries, gguf.metadata, job)
    tensors = {e.name: _typed(e, chosen.get(e.name), policy, source is not None) for e in entries}
    metadata = gguf.metadata
    if not source or any(tensors[e.name].codec != e.tensor.codec for e in entries):
        metadata = metadata | all_typed(
            _QUANTIZATION_VERSION | {FILE_TYPE: _file_type(tensors, job)}
        )
    return replace(gguf, metadata=metadata, tensors=tensors)


def with_tokenizer(gguf: Gguf, model: Model, job: Job) -> Gguf:
    """Apart from the rest, since it takes time and the tensors do not depend on it."""
    metadata = gguf.metadata
    lacks_one = TOKENS not in metadata and has_tokenizer(model.files)
    if model.family and (not _source(model) or lacks_one):
        rows, pre = model.facts["vocab_size"], architecture_of(model).pre_tokenizer
        metadata = metadata | tokenizer_metadata(
            model.files,
            model.config,
            rows,
            job.notes,
            job.options.set,
            pre,
            scalar(metadata, NAME, ""),
        )
    overridden = all_typed(overridden_ids(job.options.set))
    return replace(gguf, metadata=with_settings(metadata | overridden, job))


def _source(model: Model) -> Gguf | None:
    return model.origin.details if isinstance(model.origin.details, Gguf) else None


def _fresh(model: Model, layout: str, job: Job) -> tuple[Gguf, list[Entry]]:
    family = require_roles_only(model, layout)
    architecture = architecture_of(model)
    _require_loadable(architecture, model, job)
    stored = model.with_head() if architecture.head == "required" else model
    [entries] = disassemble(stored, architecture.table, layout)
    tensors = {entry.name: entry.tensor for entry in entries}
    metadata, divisors = write_config(architecture, model, tensors, layout, job)
    if family.norm_offset:
        text = "to norms, as llama.cpp needs. In F32 that rounds only values very near zero"
        job.notes.add("lossy", f"Added {family.norm_offset:g} {text}")
    general = all_typed({ARCHITECTURE: architecture.name, TYPE: "model", NAME: architecture.name})
    entries = [*(Entry(name, tensor) for name, tensor in divisors.items()), *entries]
    return Gguf(general | metadata, {}), entries


def _require_loadable(architecture: Architecture, model: Model, job: Job) -> None:
    facts, kind = model.facts, f"llama.cpp's {architecture.name} architecture"
    biased = {key.role for key in model.tensors if key.part == BIAS}
    if unloaded := sorted(biased - set(architecture.biases.split())):
        raise RefoldError(f"{kind} has no bias on {listed(unloaded)}, and this model has one.")
    if architecture.head == "tied" and HEAD in model.tensors and job.reads_values:
        raise RefoldError(
            f"{kind} always uses the embedding as its head, and this model's differs."
        )
    width = facts["num_attention_heads"] * facts["head_dim"]
    if not architecture.own_head_size and width != facts["hidden_size"]:
        raise RefoldError(f"{kind} needs heads that add up to the hidden size, and these do not.")
    depth = architecture.qk_norm_layers
    if depth and (model.layers >= depth) != (Key("q_norm", 0) in model.tensors):
        job.notes.add(
            "warning",
            f"llama.cpp will not load this file: {kind} has norms on q and k if, and only if, "
            f"there are {depth} layers or more.",
        )


def _copy(model: Model, source: Gguf, layout: str, job: Job) -> tuple[Gguf, list[Entry]]:
    """The source's keys, names and order, with whatever `--set` and `--lora` changed."""
    entries, metadata, divisors = [], source.metadata, model.buffers
    if architecture := model.family and stored_architecture(metadata):
        model = _as_wide_as_stored(model)
        stored = model.with_head() if "output.weight" in source.tensors else model
        [entries] = disassemble(stored, architecture.table_for(source.tensors, model), layout)
        if job.fact_overrides:
            tensors = {entry.name: entry.tensor for entry in entries}
            restated, divisors = write_config(architecture, model, tensors, layout, job)
            metadata = _without_scaling(metadata, architecture, restated) | restated
    entries += [Entry(name, tensor) for name, tensor in (divisors | model.extras).items()]
    places = {name: place for place, name in enumerate(source.tensors)}
    entries.sort(key=lambda entry: places.get(entry.name, -1))
    return replace(source, metadata=metadata), entries


def _as_wide_as_stored(model: Model) -> Model:
    """Reading narrowed these, and Gemma's offset would not always survive the way back."""
    narrowed = ((key, model.tensors.get(key)) for key in model.widened)
    wide = {key: t.base for key, t in narrowed if isinstance(t, Cast) and t.base.codec == F32}
    return replace(model, tensors=model.tensors | wide)


def _without_scaling(metadata: Metadata, architecture: Architecture, new: Metadata) -> Metadata:
    """Keys whose absence means something, and that the new ones may therefore lack."""
    stale = (KEPT, *(f"{architecture.name}.{key}" for key in (rope.PREFIX, *architecture.keys)))
    return {key: v for key, v in metadata.items() if key in new or not key.startswith(stale)}


def _typed(entry: Entry, preset: Codec | None, policy: TypePolicy, copying: bool) -> Tensor:
    """llama.cpp's kernels take norms, biases and routers in F32 only, and nothing in F64."""
    codec = entry.tensor.codec
    if not presets.is_weight_matrix(entry):
        return policy.store(entry, codec if copying else F32)
    too_wide = codec == F64 and not (copying or policy.job.options.dtype)
    return policy.apply(entry, preset or (F32 if too_wide else None))


def _file_type(tensors: Tensors, job: Job) -> int | None:
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.codec.name.lower()] += tensor.size
    quant = job.options.quant
    if MXFP4.name.lower() in sizes and quant in (None, "f32", "f16", "bf16"):
        quant = "mxfp4_moe"
    quant = quant or max(sizes, key=sizes.__getitem__, default=None)
    return presets.file_type(quant) if quant in presets.QUANTS else None
