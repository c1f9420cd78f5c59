"""From a source to a draft in another layout."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from refold.basics.errors import RefoldError, listed
from refold.basics.options import flag_of
from refold.layouts.common.layout import Draft, Layout
from refold.model import adapter
from refold.model.adapter import Adapter
from refold.model.job import Job
from refold.model.model import Model
from refold.model.options import Options
from refold.pipeline.cards import remove_paths, with_own_readme
from refold.pipeline.completeness import refuse_incomplete
from refold.pipeline.edits import apply_settings
from refold.pipeline.layer_lists import fit_lists
from refold.pipeline.overrides import report_overrides
from refold.pipeline.preparation import prepare
from refold.pipeline.reading import Opened
from refold.pipeline.readings import Readings
from refold.pipeline.registry import target_layouts
from refold.pipeline.resizing import resize_all
from refold.pipeline.selecting import advising_flags
from refold.pipeline.stored_sizes import split_resizing
from refold.quantize.recipes import Recipe
from refold.storage.folder import Source
from refold.storage.locate import Location
from refold.tokenizers.keys import HF_TEMPLATE
from refold.tokenizers.side_files import refuse_lost_tokenizer, report_lost_folders

_OPTIONAL_FLAGS = ("tp", "pp", "ep", "experts", "container", "max_shard_size", "imatrix", "fit")
# With these, the result is another model than the source.
_EDITS = ("average", "lora", "layers", "drop")


@dataclass(frozen=True)
class Translation:
    opened: Opened
    target: Layout[Any]
    content: Model | Adapter  # as it went to the target: merged, and without what was dropped
    draft: Draft
    job: Job  # as it went to the target
    fitted: dict[str, Any] | None = None  # the choice of `--fit`, as a precision map

    @property
    def estimates_importance(self) -> bool:
        """Whether a rule has the head quantized with an estimate of its importance."""
        rules = self.job.precision.document()["rules"] if self.job.precision else []
        return any("importance" in rule for rule in rules)


def translate(
    location: Location | Source,
    job: Job,
    *,
    same_layout: bool = False,
    readings: Readings | None = None,
) -> Translation:
    """Do everything short of writing. With `same_layout`, a missing `--to` means the source's."""
    options = job.options
    targets = target_layouts(options.to, job.output_name)
    readings, job = readings or Readings(), job.claiming(_settings_of(targets, options))
    opened = readings.open(location, job, wants_adapter="model" not in targets)
    job = opened.job
    target = opened.layout if same_layout and not options.to else _target(targets, opened.layout)
    _check_flags(target, options)
    if isinstance(job.precision, Recipe) and target.names != "gguf":
        raise RefoldError(
            f"{job.precision.file}: goes by a GGUF's names and types, so it does not apply to the "
            f"{target.name} layout. Write a precision map in YAML."
        )
    content = _read_for(target, opened, options, readings)
    fitted = None
    if options.fit and isinstance(content, Model):
        from refold.pipeline.fitting import fitted_rules

        rules = fitted_rules(content, target, job, options.fit[0])
        job, fitted = replace(job, precision=rules), rules.document()
    with job.notes.explaining_failure():
        draft = target.write(content, job)
    report_lost_folders(opened.checkpoint.source, content.files, draft.in_folder, job.notes)
    if job.precision:
        job.precision.require_all_used(job.notes)
    return Translation(opened, target, draft.content or content, draft, job, fitted)


def _settings_of(targets: Mapping[str, Layout[Any]], options: Options) -> list[str]:
    """Return the `--set` keys that say how to write, and are no facts of the model."""
    keys = [HF_TEMPLATE, *(adapter.SETTINGS if options.lora else ())]
    for layout in targets.values():
        keys += [*layout.settings, *layout.quant_settings.get(options.quant or "", ())]
    return keys


def _target(targets: Mapping[str, Layout[Any]], source: Layout[Any]) -> Layout[Any]:
    """Return the target's layout for the kind of thing that the source is."""
    if source.kind in targets:
        return targets[source.kind]
    is_adapter = source.kind == "adapter"
    remedy = "To merge it, give it to --lora." if is_adapter else "See `refold layouts`."
    what, name = "an adapter" if is_adapter else "a model", next(iter(targets.values())).name
    raise RefoldError(f"The source is {what}, which the {name} layout cannot hold. {remedy}")


def _read_for(
    target: Layout[Any], opened: Opened, typed: Options, readings: Readings
) -> Model | Adapter:
    """Return what goes to the target. `typed` lacks what the source's trainer implies."""
    job, options = opened.job, opened.job.options
    content, sizes = _read_whole(target, opened, readings)
    if isinstance(content, Model):
        if options.average:
            from refold.pipeline.averaging import average_all

            first, name = resize_all(content, sizes, job), opened.checkpoint.source.name
            read = partial(_read_to_average, target)
            content, sizes = average_all(first, name, replace(job, options=typed), read), {}
        prepared = apply_settings(prepare(content, target, job, sizes), options.set, job.notes)
        refuse_lost_tokenizer(prepared, target.names, job.notes)
        content = remove_paths(with_own_readme(prepared, target, options))
    elif options.layers or options.average:
        flag = "--layers" if options.layers else "--average"
        raise RefoldError(f"{flag} applies to models, and the source is an adapter.")
    elif options.lora:
        raise RefoldError("--lora merges into a model, and the source is an adapter.")
    for keyword in _EDITS:
        if getattr(options, keyword):
            job.notes.edited(flag_of(keyword))
    return content


def _read_whole(
    target: Layout[Any], opened: Opened, readings: Readings
) -> tuple[Model | Adapter, dict[str, int]]:
    """Return what a source holds, and the sizes that `--set` is yet to give it."""
    job, options = opened.job, opened.job.options
    opened, sizes = split_resizing(opened)
    with advising_flags(options.selection):
        content = readings.read(opened, target.holds_towers)
    if isinstance(content, Model):
        towers = opened.layout.holds_towers and target.holds_towers and not options.text_only
        refuse_incomplete(content, opened.dropped, job.notes, towers=towers)
        report_overrides(content, opened)
        content = fit_lists(content, options.set, job.notes)
    return content, sizes


def _read_to_average(target: Layout[Any], opened: Opened) -> Model:
    if opened.layout.kind != "model":
        raise RefoldError("It is an adapter. To merge it, give it to --lora.")
    model, sizes = _read_whole(target, opened, Readings())
    assert isinstance(model, Model)
    return resize_all(model, sizes, opened.job)


def _check_flags(target: Layout[Any], options: Options) -> None:
    if len(options.fit) + bool(options.quant) > 1:
        raise RefoldError("--quant and each size of --fit choose the types. Give one of them.")
    if target.kind == "adapter" and (options.fit or options.quant not in (None, *target.quants)):
        raise RefoldError(
            "The source is an adapter, which is not quantized alone. To merge it and quantize the "
            "result, make its base model the source, and give the adapter to --lora."
        )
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
