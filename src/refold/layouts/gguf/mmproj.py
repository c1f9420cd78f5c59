"""The second GGUF of a multimodal model, which holds its other towers."""

from collections.abc import Sequence
from dataclasses import replace

from refold.containers.documents import read_json
from refold.containers.gguf.file import Gguf
from refold.containers.gguf.keys import ARCHITECTURE, TYPE, all_typed, as_json, from_json
from refold.containers.gguf.reader import open_gguf
from refold.containers.gguf.values import scalar
from refold.errors import RefoldError, TransientError, listed
from refold.families import mentioning
from refold.families.common.gguf_architectures import own_keys
from refold.families.common.towers import (
    TEXT,
    InMmproj,
    in_wrapper,
    towers_of,
    unused_tensors,
    with_towers,
)
from refold.job import Job
from refold.layouts.common.resolve_config import require_same_model
from refold.layouts.gguf.hyperparameters import KEPT
from refold.lazy.codec import F32
from refold.lazy.tensor import Tensors
from refold.mapping.assembly import assemble, best_table, disassemble
from refold.mapping.config_map import ConfigMap
from refold.mapping.slots import slots
from refold.mapping.table import norms_plus, overlay
from refold.mapping.widening import narrowed, with_widened
from refold.model.family import Family
from refold.model.model import Model
from refold.model.traits import Trait
from refold.quantize.policy import TypePolicy
from refold.storage.blob import Blob
from refold.storage.folder import Source

_CLIP = "clip"
_PROCESSORS = "refold.processors"  # the contents of these files, by name
_PROCESSOR_FILES = tuple(f"{kind}processor_config.json" for kind in ("", "pre", "video_pre"))


def write_towers(model: Model, job: Job) -> tuple[Model, Gguf]:
    """Return what is kept of a model, and its towers' file. `--quant` leaves those as floats."""
    unused = unused_tensors(model)
    for name in unused:
        job.notes.add("info", "Left out, since they change no logit", name)
    model = replace(model, extras={n: t for n, t in model.extras.items() if n not in unused})
    assert model.wrapper
    towers = towers_of(model)
    keys: dict[str, object] = {}
    tensors: Tensors = {}
    for tower in towers:
        family, spelling = tower.known_family, _spelling(tower.known_family)
        table = ConfigMap(spelling.keys, implied=spelling.implied)
        stated = table.values(tower.facts)
        run = Model(family, table.read(stated, "The mmproj file", family.defaults))
        require_same_model(tower, run, "mmproj", job.notes)
        kind = f"{spelling.modality}.projector_type" if len(towers) > 1 else "projector_type"
        keys |= stated | {kind: spelling.projector}
        policy = TypePolicy(tower, job, "gguf")
        [entries] = disassemble(tower, norms_plus(spelling.rows, family), "mmproj")
        for entry in entries:
            codec = F32 if Trait.FLOAT32 in entry.traits else policy.default(entry)
            tensors[entry.name] = policy.store(entry, codec)
    outer = {key: value for key, value in model.wrapper.config.items() if key != TEXT}
    processors = {n: read_json(b) for n, b in model.files.items() if n in _PROCESSOR_FILES}
    general = {ARCHITECTURE: _CLIP, TYPE: "mmproj"}
    own = {KEPT: as_json(outer), _PROCESSORS: as_json(processors)}
    return model, Gguf(all_typed(general) | all_typed(keys, f"{_CLIP}.") | all_typed(own), tensors)


def with_towers_from(source: Source, model: Model, job: Job) -> Model:
    """Return the model with the towers of an mmproj file. One that was not asked for may fail."""
    try:
        return _with_towers(model, open_gguf(source), source.name, job)
    except RefoldError as error:
        if job.options.mmproj or isinstance(error, TransientError):
            raise
        job.notes.add("warning", f"Left out {source.name}: {error}".replace("\n", " "))
        return model


def _with_towers(model: Model, gguf: Gguf, where: str, job: Job) -> Model:
    if scalar(gguf.metadata, ARCHITECTURE) != _CLIP:
        raise RefoldError(f"{where}: is not an mmproj file.")
    _ = model.known_family
    keys, left = own_keys(gguf.metadata), dict(gguf.tensors)
    projectors = [value for key, value in keys.items() if key.endswith("projector_type")]
    outer, towers = from_json(gguf.metadata, KEPT), []
    for family in _families(projectors, outer.get("model_type"), model, where):
        spelling = _spelling(family)
        config = ConfigMap(spelling.keys, implied=spelling.implied)
        tower = Model(family, config.read(keys, where, family.defaults, f"{_CLIP}."))
        tables = [
            norms_plus(overlay(spelling.rows, rows), family) for rows in ({}, *spelling.older)
        ]
        table = tables[best_table(tower, tables, left)]
        found = slots(table, tower.possible_keys(), tower.geometry, tower.layers)
        stored = {slot.name: left.pop(slot.name) for slot in found if slot.name in left}
        tower = with_widened(assemble(tower, table, [stored]))
        towers.append(narrowed(tower, job.notes, reads_values=job.reads_values))
    if left:
        raise RefoldError(f"{where}: holds {listed(left, 3)}, which its towers do not have.")
    processors = from_json(gguf.metadata, _PROCESSORS).items()
    files = {
        name: Blob.holding(str(as_json(settings)).encode())
        for name, settings in processors
        if name in _PROCESSOR_FILES
    }
    return with_towers(replace(model, files=model.files | files), towers, outer)


def _families(
    projectors: Sequence[object], wrapper: object, model: Model, where: str
) -> list[Family]:
    families = []
    for projector in projectors or [None]:
        known = [
            f for f in mentioning(str(projector), "TOWERS") if _spelling(f).projector == projector
        ]
        text = model.known_family.name
        fitting = [f for f in known if not in_wrapper(f).texts or text in in_wrapper(f).texts]
        if not fitting:
            raise RefoldError(
                f"{where}: refold knows no projector {projector!r:.60} for a {text} model."
            )
        families.append(max(fitting, key=lambda family: in_wrapper(family).name == wrapper))
    return families


def _spelling(family: Family) -> InMmproj:
    spelling = family.spelling(InMmproj)
    if spelling is None:
        raise RefoldError(f"The gguf layout cannot hold a {family.name} tower. Give --text-only.")
    return spelling
