"""From a source to a draft in another layout."""

from dataclasses import dataclass, replace
from typing import Any

from refold.basics.errors import RefoldError, listed
from refold.basics.options import flag_of
from refold.families.common import wrappers
from refold.layouts.common.hf_forms import require_stated_numbers
from refold.layouts.common.hf_model import HF
from refold.layouts.common.layout import Draft, Layout
from refold.model import adapter
from refold.model.adapter import Adapter
from refold.model.job import Job
from refold.model.mapping.assembly import require_no_strays
from refold.model.model import Model
from refold.model.options import Options
from refold.pipeline.cards import remove_paths, with_own_readme
from refold.pipeline.completeness import refuse_incomplete, report_strays
from refold.pipeline.edits import apply_settings
from refold.pipeline.layer_lists import fit_lists
from refold.pipeline.overrides import report_overrides
from refold.pipeline.prediction import with_prediction_settled
from refold.pipeline.reading import Opened, open_source, read_content
from refold.pipeline.registry import target_layouts
from refold.pipeline.selecting import advising_flags, require_loadable_prefix
from refold.pipeline.steps import bake_head, without_auxiliary
from refold.storage.folder import Source
from refold.storage.locate import Location
from refold.tokenizers.keys import HF_TEMPLATE
from refold.tokenizers.side_files import refuse_lost_tokenizer, report_lost_folders

_OPTIONAL_FLAGS = ("tp", "pp", "ep", "experts", "container", "max_shard_size", "imatrix", "fit")
_EDITS = ("lora", "layers", "drop")  # with these, the result is another model than the source


@dataclass(frozen=True)
class Translation:
    opened: Opened
    target: Layout[Any]
    content: Model | Adapter  # as it went to the target: merged, and without what was dropped
    draft: Draft
    job: Job  # as it went to the target
    fitted: dict[str, Any] | None = None  # the choice of `--fit`, as a precision map


def translate(location: Location | Source, job: Job, *, same_layout: bool = False) -> Translation:
    """Everything short of writing. With `same_layout`, a missing `--to` means the source's."""
    options = job.options
    targets = target_layouts(options.to, job.output_name)
    keys = [HF_TEMPLATE, *(key for layout in targets.values() for key in layout.settings)]
    for layout in targets.values():
        keys += layout.quant_settings.get(options.quant or "", ())
    opened = open_source(
        location,
        job.claiming([*keys, *adapter.SETTINGS] if options.lora else keys),
        wants_adapter="model" not in targets,
    )
    job, kind = opened.job, opened.layout.kind
    target = opened.layout if same_layout and not options.to else targets.get(kind)
    if target is None:
        remedy = "To merge it, give it to --lora." if kind == "adapter" else "See `refold layouts`."
        what = "an adapter" if kind == "adapter" else "a model"
        name = next(iter(targets.values())).name
        raise RefoldError(f"The source is {what}, which the {name} layout cannot hold. {remedy}")
    _check_flags(target, options)
    with advising_flags(options.selection):
        content = read_content(opened, base_towers=target.holds_towers)
    if isinstance(content, Model):
        towers = opened.layout.holds_towers and target.holds_towers and not options.text_only
        refuse_incomplete(content, opened.dropped, job.notes, towers=towers)
        report_overrides(content, opened)
        content = fit_lists(content, options.set, job.notes)
        prepared = apply_settings(_prepared(content, target, job), options.set, job.notes)
        refuse_lost_tokenizer(prepared, target.names, job.notes)
        content = remove_paths(with_own_readme(prepared, content.card, job))
    elif options.layers:
        raise RefoldError("--layers applies to models, and the source is an adapter.")
    elif options.lora:
        raise RefoldError("--lora merges into a model, and the source is an adapter.")
    for keyword in _EDITS:
        if getattr(options, keyword):
            job.notes.edited(flag_of(keyword))
    fitted = None
    if options.fit and isinstance(content, Model):
        from refold.pipeline.fitting import fitted_rules

        rules = fitted_rules(content, target, job, options.fit)
        job, fitted = replace(job, precision=rules), rules.document()
    draft = target.write(content, job)
    report_lost_folders(opened.checkpoint.source, content.files, draft.in_folder, job.notes)
    if job.precision:
        job.precision.require_all_used(job.notes)
    return Translation(opened, target, draft.content or content, draft, job, fitted)


def _prepared(model: Model, target: Layout[Any], job: Job) -> Model:
    options, renames = job.options, model.origin.names != target.names
    if options.mmproj and not model.origin.metadata:
        raise RefoldError("--mmproj goes with a GGUF, and the source is not one.")
    if options.lora:
        from refold.pipeline.merging import merge_all

        model = merge_all(model, job)
    if options.layers:
        from refold.pipeline.layers import keep_layers

        if options.imatrix and options.layers[-1] >= len(options.layers):
            raise RefoldError("--imatrix goes by layer numbers, so --layers must be 0-N with it.")
        model = keep_layers(model, options.layers, job.notes)
    if options.text_only and not model.family and not model.origin.metadata:
        raise RefoldError(
            "--text-only: refold does not know this architecture, so it cannot tell which tensors "
            "are the language model's. Leave the others out with --drop."
        )
    if model.family:
        moves = renames or (model.supplied and target.names != HF)
        model = with_prediction_settled(model, target.name if moves else None, job.notes)
    if options.text_only or (renames and not model.extras):
        model = wrappers.text_only(model, job.notes)
    if model.family is None:
        return model
    if (renames or options.text_only) and (target.names == HF or not target.holds(model.family)):
        model = wrappers.standing_alone(model, job.notes)
    require_loadable_prefix(model, options.selection.entry)
    if renames:
        if job.reads_values:
            require_stated_numbers(model, target.name)
        require_no_strays(model, model.strays, target.name)
        _require_translated(model, target.name)
        for name in model.buffers:
            job.notes.add("info", "Left out, since a loader works them out", name)
        model = target.as_held(model, job.notes)
        held = target.auxiliary_roles(model.known_family)
        model = without_auxiliary(model, held, target.name, job.notes)
    else:
        changes = options.lora or options.dtype or options.quant or options.quantizes
        report_strays(model, job.notes, changes_values=bool(changes))
    return model if target.normalizes_head else bake_head(model, job.notes)


def _require_translated(model: Model, layout: str) -> None:
    if keys := list(model.untranslated):
        raise RefoldError(
            f"The source has {listed(keys)}, which may change what llama.cpp computes, and the "
            f"{layout} layout has no such key.\nTo go on without it, give --set {keys[0]}=null."
        )


def _check_flags(target: Layout[Any], options: Options) -> None:
    if not target.writable:
        raise RefoldError(f"refold reads the {target.name} layout but does not write it.")
    for flag in _OPTIONAL_FLAGS:
        if flag not in target.flags and getattr(options, flag) != getattr(Options(), flag):
            raise RefoldError(
                f"--{flag.replace('_', '-')} does not apply to the {target.name} layout. "
                "`refold layouts` lists the flags of each."
            )
    if options.container and options.container not in target.containers:
        raise RefoldError(
            f"--container {options.container} does not apply to the {target.name} layout. "
            f"Choose {' or '.join(target.containers)}."
        )
    if reason := target.refused_quants.get(options.quant or ""):
        raise RefoldError(f"--quant {options.quant}: {reason}")
    if options.quant and options.quant not in target.quants:
        known = f"It has {listed(target.quants, 40)}." if target.quants else "It has none."
        raise RefoldError(
            f"--quant {options.quant}: not a type of the {target.name} layout. {known}"
        )
