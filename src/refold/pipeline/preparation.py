"""From a model as it was read to the model that a layout is given to write."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from refold.basics.errors import RefoldError, listed
from refold.catalog import wrappers
from refold.catalog.own_code import find_own_class
from refold.layouts.common.hf_forms import require_stated_numbers
from refold.layouts.common.hf_model import HF
from refold.layouts.common.layout import Layout
from refold.model.job import Job
from refold.model.mapping.assembly import require_no_strays
from refold.model.model import Model
from refold.pipeline.completeness import report_strays
from refold.pipeline.mtp import settle_mtp_layers
from refold.pipeline.resizing import resize_all
from refold.pipeline.selecting import require_loadable_prefix
from refold.pipeline.steps import bake_head, bake_head_columns, without_auxiliary
from refold.tensors.notes import Notes


def prepare(model: Model, target: Layout[Any], job: Job, sizes: Mapping[str, int]) -> Model:
    """Return the model with the job's edits and these sizes, and only what the target can hold."""
    options, renames = job.options, model.origin.names != target.names
    if options.mmproj and not model.origin.metadata:
        raise RefoldError("--mmproj goes with a GGUF, and the source is not one.")
    model = resize_all(_merge_and_cut(model, job), sizes, job)
    if model.family:
        model = settle_mtp_layers(model, target, job.fact_overrides, job.notes)
    model = _unwrap(model, target, job.notes, text_only=options.text_only, renames=renames)
    if model.family is None:
        return model
    require_loadable_prefix(model, options.selection.entry)
    if renames:
        if job.reads_values:
            require_stated_numbers(model, target.name)
        model = _keep_what_has_roles(_without_placed(model, target, job), target, job.notes)
    else:
        changes = options.changes_weights or options.dtype or options.quant or options.quantizes
        report_strays(_without_placed(model, target, job), job.notes, changes_values=bool(changes))
    return model if target.normalizes_head else bake_head(model, job.notes)


def _merge_and_cut(model: Model, job: Job) -> Model:
    options = job.options
    if options.lora:
        from refold.pipeline.merging import merge_all

        model = merge_all(model, job)
    if options.layers:
        from refold.pipeline.layers import keep_layers

        if options.imatrix and options.layers[-1] >= len(options.layers):
            raise RefoldError("--imatrix goes by layer numbers, so --layers must be 0-N with it.")
        model = keep_layers(model, options.layers, job.notes)
    return model


def _unwrap(
    model: Model, target: Layout[Any], notes: Notes, *, text_only: bool, renames: bool
) -> Model:
    """Return the language model alone, if that was asked for or no other tower is there."""
    if text_only and not model.family and not model.origin.metadata:
        raise RefoldError(
            "--text-only: refold does not know this architecture, so it cannot tell which tensors "
            "are the language model's. Leave the others out with --drop."
        )
    if renames and model.unread_towers and not text_only:
        text = f"The towers in {model.unread_towers} cannot be read, so the result would lack them."
        notes.refuse("mmproj", f"{text} For the language model alone, give --text-only.")
    if text_only or (renames and not model.extras):
        model = wrappers.text_only(model, notes)
    if not model.family or not (renames or text_only):
        return model
    needs_kin = target.names == HF or not target.holds(model.family)
    return wrappers.standing_alone(model, notes) if needs_kin else model


def _without_placed(model: Model, target: Layout[Any], job: Job) -> Model:
    """Return the model with only those strays for which the target has no place."""
    placed = set(target.placed_extras(model, job)) if model.strays and not model.wrapper else ()
    return replace(model, strays=tuple(name for name in model.strays if name not in placed))


def _keep_what_has_roles(model: Model, target: Layout[Any], notes: Notes) -> Model:
    """Return what another layout can state of the model. What else it has is refused."""
    require_no_strays(model, model.strays, target.name)
    if keys := list(model.untranslated):
        raise RefoldError(
            f"The source has {listed(keys)}, which may change what llama.cpp computes, and the "
            f"{target.name} layout has no such key.\n"
            f"To go on without it, give --set {keys[0]}=null."
        )
    if model.origin.layout == HF and (own := find_own_class(model)):
        notes.refuse(
            "own_code",
            f"The source runs its own code, as {own!r:.60}, and the {target.name} layout would run "
            f"it as a stock {model.known_family.architecture}. refold cannot tell whether the two "
            "compute the same. In hf, the code is carried along.",
        )
    for name in model.buffers:
        notes.add("info", "Left out, since a loader works them out", name)
    model = target.as_held(bake_head_columns(model, notes), notes)
    held = target.auxiliary_roles(model.known_family)
    return without_auxiliary(model, held, target.name, notes)
