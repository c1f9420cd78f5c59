"""From a location to a model or an adapter, and from there to a draft in another layout."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from refold.errors import RefoldError, listed
from refold.layouts import wrappers
from refold.layouts.assembly import require_roles_only
from refold.layouts.job import Base, Job, Options
from refold.layouts.layout import Checkpoint, Draft, Layout
from refold.layouts.registry import source_layout, target_layouts
from refold.layouts.settling import bake_head, settle
from refold.layouts.side_files import with_base_tokenizer
from refold.model import adapter
from refold.model.adapter import Adapter
from refold.model.model import Model
from refold.storage.folder import Source
from refold.storage.locate import Location, locate

_OPTIONAL_FLAGS = ("tp", "pp", "experts", "container", "max_shard_size")


@dataclass(frozen=True)
class Opened:
    layout: Layout[Any]
    evidence: str
    checkpoint: Checkpoint


def start_job(options: Options, *, reads_values: bool = True, output_name: str = "model") -> Job:
    job = Job(options, reads_values, output_name)
    if options.base is not None:
        job.base = _base(options.base, reads_values)
    if options.precision is not None:
        from refold.layouts.precision import load_precision

        job.precision = load_precision(options.precision)
    return job


def open_source(location: Location | Source, job: Job) -> Opened:
    headers_only = not job.reads_values
    source = (
        location if isinstance(location, Source) else locate(location, headers_only=headers_only)
    )
    layout, evidence = source_layout(source, job.options.from_)
    job.layout_keys += layout.settings
    return Opened(layout, evidence, layout.open(source, job))


def read_content(opened: Opened, job: Job) -> Model | Adapter:
    """What a checkpoint holds, with ties and widened types settled."""
    content: Model | Adapter = opened.layout.read(opened.checkpoint, job)
    if isinstance(content, Model):
        return settle(with_base_tokenizer(content, job), job)
    return content


@dataclass(frozen=True)
class Translation:
    opened: Opened
    target: Layout[Any]
    content: Model | Adapter  # as it went to the target: merged, and without what was dropped
    draft: Draft


def translate(location: Location | Source, job: Job, *, same_layout: bool = False) -> Translation:
    """Everything short of writing. With `same_layout`, a missing `--to` means the source's."""
    options = job.options
    targets = target_layouts(options.to, job.output_name)
    job.layout_keys += [key for layout in targets.values() for key in layout.settings]
    if options.lora:
        job.layout_keys += adapter.SETTINGS
    opened = open_source(location, job)
    kind = opened.layout.kind
    target = opened.layout if same_layout and not options.to else targets.get(kind)
    if target is None:
        remedy = "To merge it, give it to --lora." if kind == "adapter" else "See `refold layouts`."
        what = "an adapter" if kind == "adapter" else "a model"
        name = next(iter(targets.values())).name
        raise RefoldError(f"The source is {what}, which the {name} layout cannot hold. {remedy}")
    _check_flags(target, options)
    content = read_content(opened, job)
    if isinstance(content, Model):
        content = _prepared(content, target, job)
    elif options.lora:
        raise RefoldError("--lora merges into a model, and the source is an adapter.")
    draft = target.write(content, job)
    if job.precision:
        job.precision.require_all_used(job.notes)
    return Translation(opened, target, draft.content or content, draft)


def _prepared(model: Model, target: Layout[Any], job: Job) -> Model:
    # A GGUF's unknown tensors have names of its own. Those that a merge adds have HF's.
    if target.name == "hf" and model.origin.layout != "hf" and not model.wrapper:
        require_roles_only(model, target.name)
    if job.options.lora:
        from refold.layouts.adapters.merge import merge_all

        model = merge_all(model, job)
    if job.options.text_only or (not model.extras and model.origin.layout != target.name):
        model = wrappers.text_only(model, job)
    if model.origin.layout != target.name:
        for name in model.buffers:
            job.notes.add("info", "Left out, since a loader works them out", name)
    return model if target.normalizes_head else bake_head(model, job)


def _check_flags(target: Layout[Any], options: Options) -> None:
    if not target.writable:
        raise RefoldError(f"refold reads the {target.name} layout but does not write it.")
    for flag in _OPTIONAL_FLAGS:
        if flag not in target.flags and getattr(options, flag) != getattr(Options(), flag):
            raise RefoldError(
                f"--{flag.replace('_', '-')} does not apply to the {target.name} layout. "
                "`refold layouts` lists the flags of each."
            )
    if reason := target.refused_quants.get(options.quant or ""):
        raise RefoldError(f"--quant {options.quant}: {reason}")
    if options.quant and options.quant not in target.quants:
        known = f"It has {listed(target.quants, 40)}." if target.quants else "It has none."
        raise RefoldError(
            f"--quant {options.quant}: not a type of the {target.name} layout. {known}"
        )


def _base(location: Location, reads_values: bool) -> Base:
    source = locate(location, headers_only=True)

    @cache
    def load() -> Model:
        job = Job(reads_values=reads_values)
        content = read_content(open_source(location, job), job)
        if not isinstance(content, Model):
            raise RefoldError(f"--base {source.name}: is an adapter, and a model is needed.")
        return content

    donor = source.file == "adapter_config.json" or (
        not source.file and source.folder.has("adapter_config.json")
    )
    if donor and not source.folder.has("config.json"):
        return Base(source, None, load)
    layout, _ = source_layout(Source(source.folder, "config.json") if donor else source, None)
    described = layout.describe(source, Job(reads_values=False))
    if not isinstance(described, Model):
        return Base(source, None, load)
    return Base(source, replace(described, tensors={}, extras={}), load)
