"""Writing the second GGUF of a multimodal model, which holds its other towers."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from refold.basics.errors import RefoldError
from refold.catalog import multimodal_of
from refold.catalog.tower_layouts import leave_out_unused
from refold.catalog.towers import (
    PREPROCESSOR,
    PROCESSOR_FILES,
    TEXT_ONLY,
    find_not_run,
    processor_settings,
    towers_of,
)
from refold.catalog.wrappers import without_language
from refold.containers.documents import Document, read_json
from refold.containers.gguf.file import Gguf
from refold.containers.gguf.keys import ARCHITECTURE, TYPE, all_typed, as_json
from refold.containers.gguf.values import Kind, Value
from refold.layouts.common.reconcile import Engine, reconcile
from refold.layouts.gguf.hyperparameters import KEPT
from refold.layouts.gguf.writing import ggml_holds
from refold.model.config import Facts
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.assembly import Entry, disassemble
from refold.model.mapping.config_map import ConfigMap
from refold.model.model import Model
from refold.model.multimodal import PROCESSOR, WIDTH
from refold.model.roles import EMBED, WEIGHT, Key
from refold.model.rows import only
from refold.model.spelling import Constant, Fold
from refold.model.traits import Trait, layer_in_name
from refold.quantize.ggml_matrices import fits, ggml_codec, is_weight_matrix
from refold.quantize.policy import TypePolicy
from refold.spellings.vision import NAMES
from refold.tensors import ops
from refold.tensors.codec import BF16, F16, F32, F64, Codec, DType
from refold.tensors.computed import Computed
from refold.tensors.index import Array, Index
from refold.tensors.leaves import InMemory
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensor, Tensors
from refold.tokenizers.added_ids import find_ids
from refold.tokenizers.side_files import holds_tokenizer

CLIP = "clip"
PROCESSORS = "refold.processors"  # the contents of the processor's files, by name
Q8_0 = ggml_codec("q8_0")
_FLOAT_QUANTS: Mapping[str | None, Codec] = {"f32": F32, "f16": F16, "bf16": BF16}


def write_towers(whole: Model, job: Job, *, in_q8_0: bool = False) -> tuple[Model, Gguf]:
    """Return what is kept of a model, and the file of its towers."""
    model = leave_out_unused(whole, job.notes)
    for section, names in find_not_run(model).items():
        if names:
            text = f"llama.cpp does not run the part of this model that its {section} describes"
            job.notes.refuse(section, f"{text}, so the GGUF would lack it. {TEXT_ONLY}")
            model = replace(model, extras={n: t for n, t in model.extras.items() if n not in names})
    towers, copying = towers_of(model), model.origin.metadata is not None
    keys: Document = {}
    tensors: Tensors = {}
    for tower in towers:
        spelling = tower.known_family.spelling("gguf")
        _report_guesses(tower, model, job.notes)
        own = _tensors(tower, model, job, in_q8_0=in_q8_0)
        modality = tower.known_family.section.removesuffix("_config")
        kind = f"{modality}.projector_type" if towers[1:] else "projector_type"
        keys |= {kind: spelling.name} | _keys(tower, own, job.notes, copying=copying)
        tensors |= own
    outer = without_language(model)
    processors = {n: read_json(blob) for n, blob in model.files.items() if n in PROCESSOR_FILES}
    metadata = all_typed({ARCHITECTURE: CLIP, TYPE: "mmproj"}) | all_typed(keys, f"{CLIP}.")
    # Here even a key that is called a factor holds a whole number.
    signed = {name for tower in towers for name in tower.known_family.spelling("gguf").signed}
    for key in (key for key, value in keys.items() if type(value) is int):
        metadata[f"{CLIP}.{key}"] = Value.of(Kind.I32 if key in signed else Kind.U32, keys[key])
    metadata |= all_typed({KEPT: as_json(outer), PROCESSORS: as_json(processors)})
    return model, Gguf(metadata, tensors)


def tower_as_run(family: Family, keys: Document, tensors: Tensors, usual: Facts) -> Model:
    """Return the tower that llama.cpp makes of a file, without its tensors.

    Where llama.cpp computes alike for several values of a fact, that of `usual` is taken.
    """
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    native = keys | shapes | {NAMES: list(tensors)}
    config = ConfigMap(family.spelling("gguf").keys).read(native, "The mmproj file", usual)
    return Model(family, config | {WIDTH: usual[WIDTH]})


def _report_guesses(tower: Model, whole: Model, notes: Notes) -> None:
    """Say which of the processor's settings no file states. llama.cpp takes them as facts."""
    if not tower.guessed:
        return
    values = ", ".join(f"{fact}={tower.facts[fact]}" for fact in sorted(tower.guessed))
    text = f"No {PREPROCESSOR} states these, so refold took the usual ones: {values}."
    remedy = "To supply that file, give --base."
    kind = multimodal_of(whole.wrapper.config) if whole.wrapper else None
    if processor_settings(whole.files):  # transformers, too, fills the gaps of a file
        notes.caveat(PROCESSOR, text)
    elif kind and tower.facts.get("hidden_size") in kind.released_widths:
        notes.add("warning", f"{text} They are the release's. For others, give --base.")
    elif not holds_tokenizer(whole):  # it takes no prompt until --base supplies both
        notes.caveat(PROCESSOR, f"{text} {remedy}")
    else:
        cause = f"No {PREPROCESSOR} says how images are prepared, and a guess may be wrong"
        notes.refuse(PROCESSOR, f"{cause}: {values}. {remedy} {TEXT_ONLY}")


def _keys(tower: Model, tensors: Tensors, notes: Notes, *, copying: bool) -> Document:
    """Return a tower's keys. It is refused if they would mean another tower."""
    family = tower.known_family
    spelling = family.spelling("gguf")
    keys = ConfigMap(spelling.keys).values(tower.facts)
    assumes = {} if copying else spelling.assumes  # a copy runs as its source did
    engine = Engine(f"llama.cpp's {spelling.name} projector", "mmproj", assumes, False)
    refused = notes.names("refused")
    try:
        reconcile(tower, engine, lambda _: tower_as_run(family, keys, tensors, tower.facts), notes)
    except RefoldError as error:
        raise RefoldError(f"{error}\n{TEXT_ONLY}") from error
    for name in notes.names("refused")[len(refused) :]:
        notes.refuse(name, TEXT_ONLY)
    return keys


def _tensors(tower: Model, text: Model, job: Job, *, in_q8_0: bool) -> Tensors:
    family = tower.known_family
    spelling = family.spelling("gguf")
    [entries] = disassemble(tower, only(spelling.rows, family.roles), "mmproj")
    for name, constant in spelling.constants.items():
        entries.append(Entry(name, _constant(constant, tower, text), role_traits=Trait.FLOAT32))
    for name, fold in spelling.folds.items():
        for layer in range(tower.layers) if "{layer}" in name else (None,):
            folded = _fold(fold, tower, layer)
            entries.append(Entry(name.format(layer=layer), folded, role_traits=Trait.FLOAT32))
    # An importance matrix and a calibration are the language model's.
    policy = TypePolicy(tower, replace(job, imatrix=None, rounding=None), "gguf", ggml_holds)
    tensors = {}
    for entry in entries:
        half = any(key.part == WEIGHT and key.role in spelling.types for key in entry.keys)
        codec = Q8_0 if in_q8_0 and _takes_q8_0(entry) else _type(entry, policy)
        tensors[entry.name] = policy.store(entry, F16 if half else codec)
    return tensors


def _takes_q8_0(entry: Entry) -> bool:
    """Return whether it is a projection in a layer.

    llama.cpp needs floats for what it convolves, looks up or transposes, as it may a projector.
    """
    tensor, fixed = entry.tensor, entry.traits & (Trait.FLOAT32 | Trait.LOOKUP)
    in_layer = layer_in_name(entry.name) is not None and "conv" not in entry.name
    is_matrix = len(tensor.shape) == 2 and is_weight_matrix(entry)
    return in_layer and is_matrix and not fixed and fits(Q8_0, tensor.cols)


def _type(entry: Entry, policy: TypePolicy) -> Codec:
    """Return a tensor's type. Towers are sensitive, so `--quant` leaves them 16 bits or more."""
    options, codec = policy.job.options, policy.default(entry)
    if Trait.FLOAT32 in entry.traits:
        return F32
    if options.quant in _FLOAT_QUANTS:
        return _FLOAT_QUANTS[options.quant]
    if options.quant and not options.dtype and codec in (F32, F64):
        return F16
    return F32 if codec == F64 else codec


def _fold(fold: Fold, tower: Model, layer: int | None) -> Tensor:
    names = (name.partition(".") for name in fold.roles.split())
    roles = [tower.tensors[Key(role, layer, None, part or WEIGHT)] for role, _, part in names]

    def compute(rows: Index, cols: Index, _: DType) -> Array:
        return np.asarray(fold.formula(*(each.read(rows, cols, F32.dtype) for each in roles)))

    folded = Computed(roles[0].shape, F32, compute)
    return ops.reshape(folded, fold.shape(tower.facts)) if fold.shape else folded


def _constant(constant: Constant, tower: Model, text: Model) -> Tensor:
    if callable(constant.value):
        return InMemory(np.array(constant.value(tower.facts), np.float32))
    tokens = constant.token if isinstance(constant.token, tuple) else (str(constant.token),)
    embedding, ids = text.tensors[EMBED], find_ids(text.files, tokens)
    if lacking := [token for token in tokens if not 0 <= ids.get(token, -1) < embedding.rows]:
        raise RefoldError(
            f"llama.cpp needs the embedding of {lacking[0]} beside this tower, and the tokenizer "
            f"lacks that token. Supply the tokenizer with --base. {TEXT_ONLY}"
        )
    rows = [ops.take(embedding, 0, range(ids[token], ids[token] + 1)) for token in tokens]
    return ops.concat(rows, 0) if rows[1:] else ops.reshape(rows[0], (embedding.cols,))


def language_model(model: Model) -> Model:
    """Return what goes into the first file."""
    return replace(model, wrapper=None, extras={name: model.extras[name] for name in model.strays})
