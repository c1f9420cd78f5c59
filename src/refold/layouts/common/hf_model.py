"""Reading tensors that have transformers' names, whichever files they came from."""

from dataclasses import dataclass, replace

from refold.basics.errors import RefoldError
from refold.catalog import wrappers
from refold.containers.wrapper_names import rename_state
from refold.layouts.common import hf_folder, hf_forms, hf_heads
from refold.layouts.common.layout import Checkpoint
from refold.layouts.common.reconcile import find_broken
from refold.layouts.common.resolve_config import describe, overridden_in_place
from refold.model.config import Config
from refold.model.job import Job
from refold.model.mapping.assembly import DERIVED_BUFFERS, MisfitError, assemble, best_table
from refold.model.model import Model, Origin
from refold.model.roles import HEAD
from refold.quantize.releases import expert_types, linear_experts
from refold.quantize.releases.copying import Release, changes_types
from refold.quantize.releases.reading import unpack_release, without_zero_biases
from refold.quantize.releases.scheme import UnknownSchemeError, scheme_files, settings_in
from refold.quantize.releases.undecodable import undecodable
from refold.spellings.hf import EXPERT_FORM, WRAPPED, expert_forms, hf_table, hf_tables, in_hf
from refold.storage.folder import Source
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors
from refold.tokenizers.side_files import side_files

HF = "hf"


@dataclass(frozen=True)
class HfOrigin(Origin):
    release: Release | None = None
    expert_form: str | None = None


def describe_hf_model(source: Source, config: Config | None, job: Job) -> Model:
    """Return the model of a config.json, or of `--base` if there is none, without tensors."""
    model = describe(wrappers.language_config(config or {}), job, complete=config is not None)
    if model.family is None:
        model = _without_family(model, config, job.fact_overrides)
    elif "auto_map" in (config or {}) and not job.fact_overrides:
        try:
            _ = model.facts
        except RefoldError as error:
            model = _by_name(model, config, error, job)
    files = side_files(source, configured=hf_folder.config_of(source) is not None)
    return replace(model, files=files, origin=HfOrigin(HF, config))


def read_hf_model(checkpoint: Checkpoint, job: Job) -> Model:
    """Return the model of a checkpoint with one rank, and with a config.json or none."""
    source = checkpoint.source
    [stored] = hf_folder.without_training_state(checkpoint, job.notes)
    stored = _without_nesting(stored, checkpoint, job.notes)
    config = _wrapper_of_base(stored, job) if checkpoint.config is None else checkpoint.config
    model = describe_hf_model(source, config, job)
    if not stored:
        raise RefoldError(f"{source.name}: holds no tensors.")
    if (
        model.family
        and wrappers.is_wrapper(config)
        and wrappers.prefixes_in(model, hf_table(model.family), stored) is None
    ):
        model = _without_family(model, config, job.fact_overrides)
    tensors, view = expert_types.pack_experts(stored, model)
    try:
        weights = unpack_release(tensors, view, source, job)
    except UnknownSchemeError as error:
        return _only_copyable(model, stored, f"{source.name}: {error}", source, job)
    is_release = weights != tensors or settings_in(view.config)
    origin = HfOrigin(
        HF, config, release=Release(stored, weights, scheme_files(source)) if is_release else None
    )
    if model.family is None:
        return replace(model, extras=weights, origin=origin)
    try:
        model, form = _with_stored_head(model, weights, job)
    except MisfitError as misfit:
        own_code = "auto_map" in (config or {}) and not _is_damage(misfit)
        if not (own_code or hf_heads.may_be_other_code(misfit)):
            raise
        return _by_name(replace(model, extras=weights, origin=origin), config, misfit, job)
    # A training checkpoint, which has no shards, stores a tied head only by accident.
    head = bool(checkpoint.weights and checkpoint.weights.shards) and HEAD in model.tensors
    return replace(model, origin=replace(origin, stored_head=head, expert_form=form))


def _without_nesting(stored: Tensors, checkpoint: Checkpoint, notes: Notes) -> Tensors:
    names = wrappers.undo_nesting(stored, checkpoint.config)
    if not names:
        return stored
    wrong = max(names, key=len)
    notes.add(
        "warning",
        f"transformers does not load {len(names):,} names that its versions 5.4 and 5.5 saved, "
        f"such as {wrong:.200}. refold reads and writes that as {names[wrong]:.200}.",
    )
    return rename_state(stored, names, checkpoint.source.name)


def _wrapper_of_base(stored: Tensors, job: Job) -> Config | None:
    """Return the base's multimodal config, if the stored names are those inside such a model."""
    base = job.base.described if job.base else None
    if (
        base
        and base.family
        and base.origin.layout == HF
        and wrappers.is_wrapper(base.origin.config)
    ):
        inside = wrappers.prefixes_in(base, hf_table(base.family), stored)
        return base.origin.config if inside else None
    return None


def _with_stored_head(model: Model, weights: Tensors, job: Job) -> tuple[Model, str | None]:
    try:
        assembled, form = _assemble_weights(model, weights, job)
    except MisfitError as misfit:
        if headless := hf_heads.headless_family(misfit):
            return _assemble_weights(replace(model, family=headless), weights, job)
        raise
    return hf_heads.with_config_as_stated(assembled, model), form


def _assemble_weights(model: Model, weights: Tensors, job: Job) -> tuple[Model, str | None]:
    family = model.known_family
    model, weights = wrappers.unwrap(model, hf_table(family), weights, model.origin.config)
    numbers = hf_forms.stored_numbers(model, weights, job.reads_values)
    weights = hf_forms.with_chunks_joined(model, weights)
    weights = {name: tensor for name, tensor in weights.items() if name not in numbers}
    # Where shapes cannot tell two forms apart, transformers' reading counts.
    misread = misread_forms(model)
    tables = sorted(hf_tables(family), key=lambda each: each[0] in misread)
    tables += [(None, t) for t in linear_experts.tables_for(weights, [t for _, t in tables])]
    form, table = tables[best_table(model, [table for _, table in tables], weights)]
    model = assemble(model, table, [without_zero_biases(weights, model, table, job)], carry=True)
    return (replace(model, buffers=model.buffers | numbers) if numbers else model), form


def _is_damage(misfit: MisfitError) -> bool:
    """Return whether some tensors are lost or spoilt. Other code would differ in every layer."""
    stored = misfit.ranks[0]
    missing = [slot for slot in misfit.found if slot.name not in stored]
    expected = {slot.name for slot in misfit.found}
    if missing and any(n not in expected and not n.endswith(DERIVED_BUFFERS) for n in stored):
        return False
    kinds: dict[tuple[str, str], bool] = {}  # whether any tensor of a kind fits
    for slot in misfit.found:
        if slot.keys[0].layer is not None or slot.name in stored:
            kind = slot.keys[0].role, slot.part
            fits = slot.name in stored and stored[slot.name].shape == slot.shape
            kinds[kind] = fits or kinds.get(kind, False)
    return all(kinds.values())


def _by_name(model: Model, stated: Config | None, error: RefoldError, job: Job) -> Model:
    """Remote code may use a stock `model_type` with a config or tensors of its own."""
    job.notes.add("warning", f"{error}".partition("\n")[0] + " Its tensors travel by name.")
    return replace(_without_family(model, stated, job.fact_overrides), refusal=str(error))


def _without_family(model: Model, stated: Config | None, fact_overrides: Config) -> Model:
    """Return a model whose tensors travel by name, with every key of its config kept."""
    config = model.config if stated is None else overridden_in_place(stated, fact_overrides)
    return replace(model, family=None, config=config)


def _only_copyable(model: Model, stored: Tensors, refusal: str, source: Source, job: Job) -> Model:
    """Return a release that cannot be decoded as a model that can only be copied."""
    options, config = job.options, model.origin.config
    decodes = changes_types(options) or options.container == hf_folder.DISTRIBUTED
    if decodes or options.changes_weights or options.experts:
        raise RefoldError(refusal)
    job.notes.add("warning", refusal)
    tensors = undecodable(stored, refusal)
    origin = HfOrigin(HF, config, release=Release(stored, tensors, scheme_files(source)))
    return replace(
        _without_family(model, config, job.fact_overrides),
        extras=tensors,
        refusal=refusal,
        origin=origin,
    )


def misread_forms(model: Model) -> dict[str, str]:
    """Return the forms of a model's experts that transformers would misread, each with how."""
    family, wrapped = model.known_family, model.wrapper is not None
    broken = {
        form: find_broken(model, in_hf(family).assumes, **{EXPERT_FORM: form, WRAPPED: wrapped})
        for form in expert_forms(family)
    }
    return {form: found["experts"].text for form, found in broken.items() if "experts" in found}
