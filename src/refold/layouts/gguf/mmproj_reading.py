"""From an mmproj file to the towers of the language model that it goes with."""

from collections.abc import Sequence
from dataclasses import replace

from refold.basics.errors import RefoldError, TransientError, listed
from refold.catalog import family_named, multimodal_of, wrappers_called
from refold.catalog.tower_layouts import fill_tower
from refold.catalog.towers import (
    PROCESSOR_FILES,
    described_towers,
    processor_files,
    with_towers,
    without_unused,
    wrapper_for,
)
from refold.catalog.wrappers import without_language, wrapper_in
from refold.containers.documents import Document
from refold.containers.gguf.file import Gguf
from refold.containers.gguf.keys import ARCHITECTURE, from_json
from refold.containers.gguf.reader import open_gguf
from refold.containers.gguf.values import scalar
from refold.layouts.gguf.hyperparameters import KEPT
from refold.layouts.gguf.mmproj import CLIP, PROCESSORS, tower_as_run
from refold.model.facts import differences
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.widening import narrow_widened, with_widened
from refold.model.model import Model
from refold.model.multimodal import WIDTH, Multimodal
from refold.model.traits import Trait
from refold.spellings.gguf.architectures import architecture_of, own_keys
from refold.storage.blob import Blob
from refold.storage.folder import Source
from refold.tensors.leaves import Zeros
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors
from refold.tokenizers.added_ids import find_ids
from refold.tokenizers.hf_settings import TEMPLATE_FILE, chat_templates, document


def with_towers_from(source: Source, model: Model, job: Job) -> Model:
    """Return the model with the towers of an mmproj file. One that was not asked for may fail."""
    try:
        gguf = open_gguf(source)
    except RefoldError as error:
        if job.options.mmproj or isinstance(error, TransientError):
            raise
        source.folder.findings.unreadable[str(error)] = None
        return model
    try:
        return with_towers_in(gguf, model, job)
    except RefoldError as error:
        if isinstance(error, TransientError):
            raise
        if job.options.mmproj:
            raise RefoldError(f"--mmproj {source.name}: {error}") from error
        text = f"Left out {source.name}: {str(error).splitlines()[0]}"
        job.notes.add("warning", text)
        return replace(model, unread_towers=source.name)


def with_towers_in(gguf: Gguf, model: Model, job: Job) -> Model:
    """Return the model with the towers of this mmproj, or refuse one that does not go with it."""
    if scalar(gguf.metadata, ARCHITECTURE) != CLIP:
        raise RefoldError("It is not an mmproj file.")
    keys, text = own_keys(gguf.metadata), model.known_family.name
    projectors = {str(value) for key, value in keys.items() if key.endswith("projector_type")}
    outer, files = _read_wrapper(gguf, job)
    model = replace(model, files=with_template_file(model.files) | files)
    stated = multimodal_of(outer)
    kinds = sorted(
        (kind for name in projectors for kind in wrappers_called(name)),
        key=lambda kind: kind is not stated,
    )
    errors = []
    for kind in kinds:
        families = [t for t in kind.towers for s in t.spellings("gguf") if s.name in projectors]
        # llama.cpp's converter writes even an audio tower that llama.cpp does not run.
        idle = "audio_config" in kind.not_run and "audio.projector_type" in keys
        if len(families) == len(projectors) - idle and (inner := as_text_of(kind, model)):
            try:
                run = _without_audio(gguf, job.notes) if idle else gguf
                return _as_kind(inner, kind, families, run, outer, job)
            except TransientError:
                raise
            except RefoldError as error:
                errors.append(error)
    named = listed(sorted(projectors)) or "that has no name"
    errors.append(RefoldError(f"refold knows no projector {named:.80} for a {text} model."))
    raise errors[0]


def _without_audio(gguf: Gguf, notes: Notes) -> Gguf:
    audio = {name for name in gguf.tensors if name.startswith(("a.", "mm.a."))}
    for name in sorted(audio):
        notes.add("lossy", "Left out, since llama.cpp does not run them", name)
    return replace(gguf, tensors={n: t for n, t in gguf.tensors.items() if n not in audio})


def with_template_file(files: dict[str, Blob]) -> dict[str, Blob]:
    """Add the chat template as a file, since a processor ignores the tokenizer's settings."""
    template = chat_templates(files, document(files, "tokenizer_config.json")).get("default")
    if template is None:
        return files
    return {TEMPLATE_FILE: Blob.holding(template.encode(errors="replace"), TEMPLATE_FILE)} | files


def as_text_of(kind: Multimodal, model: Model) -> Model | None:
    """Return the model as this wrapper's language model, which may borrow its architecture."""
    if kind.any_text or kind.text == model.known_family.name:
        return model
    family = family_named(kind.text)
    spelling = next(iter(family.spellings("gguf")), None) if family else None
    if spelling and spelling.borrowed and spelling.name == architecture_of(model).name:
        return replace(model, family=family, config=model.config | {"model_type": kind.text})
    return None


def _read_wrapper(gguf: Gguf, job: Job) -> tuple[Document, dict[str, Blob]]:
    """Return the wrapper's config and the processor's files, as refold kept them or `--base`'s."""
    base = job.base.described if job.base else None
    if KEPT not in gguf.metadata and base and base.family and base.origin.config:
        wrapped = without_unused(replace(base, wrapper=wrapper_in(base.origin.config)))
        files = {name: blob for name, blob in base.files.items() if name in PROCESSOR_FILES}
        return without_language(wrapped), files
    return from_json(gguf.metadata, KEPT), processor_files(from_json(gguf.metadata, PROCESSORS))


def _as_kind(
    model: Model,
    kind: Multimodal,
    families: Sequence[Family],
    gguf: Gguf,
    outer: Document,
    job: Job,
) -> Model:
    """Return the model as one kind of multimodal model.

    A config that says more than the file's keys is used only if it agrees with them.
    """
    stated = described_towers(outer, model) if multimodal_of(outer) is kind else []
    facts, keys = {tower.family: tower.facts for tower in stated}, own_keys(gguf.metadata)
    of_text = {key: model.facts.get(key) for key in kind.text_facts}
    of_text[WIDTH] = model.facts["hidden_size"]
    towers = [
        tower_as_run(family, keys, gguf.tensors, facts.get(family, {**family.defaults, **of_text}))
        for family in families
    ]
    if len(stated) == len(towers) and all(map(_same, stated, towers)):
        towers = stated
    else:
        if stated:
            text = "The mmproj file's towers are not those of the config that refold was given"
            job.notes.add("warning", f"{text}, so it made a config from the file's own keys.")
        outer, files = wrapper_for(
            towers, kind, model.files, find_ids(model.files, kind.tokens.values())
        )
        model = replace(model, files=files)
    left = dict(gguf.tensors)
    towers = [read_tower(tower, "gguf", left, job) for tower in towers]
    if left:
        raise RefoldError(f"It holds {listed(left, 3)}, which a {kind.name} model does not have.")
    return with_towers(model, towers, kind, outer)


def _same(stated: Model, run: Model) -> bool:
    return stated.family is run.family and not any(differences(stated.maths, run.maths))


def read_tower(tower: Model, layout: str, left: Tensors, job: Job) -> Model:
    """Return a tower with its tensors, which are taken out of `left`."""
    tower = with_widened(fill_tower(tower, layout, left))
    return _with_idle_rows(narrow_widened(tower, job.notes, reads_values=job.reads_values))


def _with_idle_rows(tower: Model) -> Model:
    """Add zeros for what nothing runs, if the file lacks it and transformers still wants it."""
    keys = (key for key in tower.possible_keys() if Trait.OPTIONAL in tower.traits(key))
    zeros = {key: Zeros(tower.geometry.shape(key), tower.dtype) for key in keys}
    return replace(tower, tensors=zeros | tower.tensors)
