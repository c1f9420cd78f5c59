"""An embedder's pooling and Dense modules, as keys and tensors."""

from dataclasses import replace

from refold.basics.errors import listed
from refold.containers.documents import Document
from refold.containers.gguf.keys import all_typed, as_json, from_json
from refold.containers.gguf.values import Metadata
from refold.model.config import lookup
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.module_files import SETTINGS, modules_of, with_modules
from refold.model.modules import Modules
from refold.model.parts.heads import SCORE
from refold.model.traits import Trait
from refold.spellings.gguf.architectures import Architecture, architecture_of, own_keys
from refold.spellings.gguf.keys import DENSE_MODULES
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors

KEPT = "refold.modules"  # what sentence-transformers needs and llama.cpp has no key for, as JSON
POOLING, RANK = "pooling_type", 4
DENSE = ("dense_2.weight", "dense_3.weight")
_CODES: dict[tuple[str, ...], int] = {("mean",): 1, ("cls",): 2, ("lasttoken",): 3}


def with_held_modules(model: Model, notes: Notes) -> Model:
    """Return the model with those of its modules that a GGUF holds, and refuse the others."""
    modules = modules_of(model)
    if modules is None:
        return model
    architecture = architecture_of(model)
    differs = "so its embeddings will differ from those of sentence-transformers"
    if modules.pooling and modules.pooling not in _CODES:
        notes.refuse(
            "pooling", f"llama.cpp cannot pool by {' and '.join(modules.pooling)}, {differs}."
        )
    if modules.absent:
        lost = f"modules.json lists {listed(modules.absent)}, which the source lacks"
        notes.refuse("modules", f"{lost}. The GGUF would lack it too, {differs}.")
    if not modules.pools_prompt:
        notes.refuse("include_prompt", f"llama.cpp pools the tokens of a prompt too, {differs}.")
    if lookup(modules.settings.get(SETTINGS[0], {}), "modality_config.message"):
        text = f"llama.cpp does not put a text into the chat template, {differs} unless you do."
        notes.refuse("chat_template", text)
    if modules.others or not _loads_dense(architecture, modules, model.facts["hidden_size"]):
        folders = [*(name.partition("/")[0] for name in modules.tensors), *modules.others]
        kind = f"llama.cpp's {architecture.name} architecture"
        notes.refuse(
            "modules", f"{kind} has no place for the module in {listed(folders)}, {differs}."
        )
        modules = replace(modules, dense=(), others=())
    return with_modules(model, modules)


def _has_dense(architecture: Architecture) -> bool:
    return DENSE_MODULES.keys() <= architecture.spelling.keys.keys()


def _loads_dense(architecture: Architecture, modules: Modules, width: int) -> bool:
    """Return whether these are one or two matrices that lead back to the model's own width."""
    dense = modules.dense
    if not dense:
        return True
    chained = [width, *(matrix.rows for matrix in dense)] == [*(m.cols for m in dense), width]
    return _has_dense(architecture) and len(dense) <= len(DENSE) and chained


def module_entries(model: Model) -> list[Entry]:
    dense = model.modules.dense if model.modules else ()
    return [Entry(name, matrix, (), Trait.NONE) for name, matrix in zip(DENSE, dense, strict=False)]


def pooling_keys(model: Model, architecture: Architecture) -> Metadata:
    modules, prefix = model.modules, f"{architecture.name}."
    if model.geometry.get(SCORE):
        return all_typed({POOLING: RANK}, prefix)
    if modules is None:
        return {}
    keys = {POOLING: _CODES.get(modules.pooling)}
    for entry in module_entries(model):
        name = entry.name.removesuffix(".weight")
        keys |= {f"{name}_feat_in": entry.tensor.cols, f"{name}_feat_out": entry.tensor.rows}
    kept: Document = {
        "pooling": () if modules.pooling in _CODES else modules.pooling,
        "skips_prompt": not modules.pools_prompt,
        "normalizes": modules.normalizes,
        **modules.settings,
    }
    return all_typed(keys, prefix) | all_typed(
        {KEPT: as_json({k: v for k, v in kept.items() if v})}
    )


def read_modules(
    architecture: Architecture, metadata: Metadata, tensors: Tensors
) -> Modules | None:
    code, kept = own_keys(metadata).get(POOLING), from_json(metadata, KEPT)
    other = tuple(map(str, kept["pooling"])) if isinstance(kept.get("pooling"), list) else ()
    pooling = next((modes for modes, number in _CODES.items() if number == code), other)
    if not pooling:
        return None
    loaded = _has_dense(architecture) and DENSE[0] in tensors
    return Modules(
        pooling,
        pools_prompt=not kept.get("skips_prompt"),
        dense=tuple(tensors[name] for name in DENSE if loaded and name in tensors),
        normalizes=bool(kept.get("normalizes")),
        settings={name: kept[name] for name in SETTINGS if isinstance(kept.get(name), dict)},
    )
