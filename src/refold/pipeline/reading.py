"""From a location to a model or an adapter."""

import re
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

from refold.basics.errors import RefoldError
from refold.catalog.own_code import find_own_class
from refold.catalog.wrappers import is_wrapper
from refold.containers.shards import refuse_placeholders
from refold.containers.weight_set import WeightSource
from refold.layouts.common.hf_model import HF
from refold.layouts.common.layout import Checkpoint, Layout
from refold.layouts.common.rank_files import whole_grid
from refold.layouts.common.trainer import Gathered
from refold.model.adapter import SETTINGS, Adapter
from refold.model.job import Base, Job
from refold.model.mapping.assembly import MisfitError
from refold.model.model import Model
from refold.model.options import Options
from refold.pipeline.cards import with_source_card
from refold.pipeline.completeness import refuse_unproven
from refold.pipeline.registry import LAYOUT_FILES, in_house_layout, source_layout
from refold.pipeline.selecting import apply_selection, refuse_ambiguous
from refold.pipeline.ties_and_widening import with_ties_and_narrowing
from refold.pipeline.trainers import TRAINER_FILES, gather
from refold.storage.folder import MemoryFolder, Source
from refold.storage.locate import Location, locate
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors
from refold.tokenizers.side_files import (
    needs_base_tokenizer,
    report_findings,
    with_base_tokenizer,
    without,
)

_PEFT_FACTOR = re.compile(r"\.(lora_A|lora_embedding_A|trainable_tokens_delta)\.")


class Detected(NamedTuple):
    source: Source
    layout: Layout[Any]
    evidence: str
    gathered: Gathered | None = None  # if a trainer saved it in pieces


@dataclass(frozen=True)
class Opened:
    layout: Layout[Any]
    evidence: str
    checkpoint: Checkpoint
    job: Job  # which knows the `--set` keys of this layout
    trainer: str | None = None
    dropped: Tensors = field(default_factory=dict)  # by `--drop`

    @property
    def layout_name(self) -> str:
        """The name that users know the source's layout by."""
        return self.trainer or self.layout.name


def start_job(options: Options, *, reads_values: bool = True, output_name: str = "model") -> Job:
    """Return a job with the files that its options name, other than the source, opened."""
    base = None if options.base is None else _base(options.base, options, reads_values)
    precision = None
    if options.precision is not None:
        from refold.quantize.precision import load_precision

        precision = load_precision(options.precision)
    imatrix = None
    if options.imatrix is not None:
        from refold.containers.imatrix import load_imatrix

        imatrix = load_imatrix(options.imatrix)
        if options.layers:
            from refold.quantize.importance import first_layers

            imatrix = first_layers(imatrix, len(options.layers))
    return Job(
        options, reads_values, output_name, base, precision, imatrix, notes=Notes(options.accept)
    )


def detect(location: Location | Source, job: Job) -> Detected:
    if not isinstance(location, Source):
        location = locate(location, headers_only=not job.reads_values)
    location, name = whole_grid(location), job.options.from_
    source = WeightSource(
        location.folder, location.file, location.refusal, selection=job.options.selection
    )
    if isinstance(location, WeightSource) and location.gathered:  # a mapping of tensors
        source.gathered = location.gathered
    elif gathered := gather(source, name):
        inner = None if (name or "").lower() == gathered.trainer else name
        layout, _ = source_layout(gathered.source, inner)
        return Detected(gathered.source, layout, gathered.evidence, gathered)
    own = None if name else in_house_layout(source, [job.options.to])
    return Detected(source, *(own or source_layout(source, name)))


def open_source(
    location: Location | Source | Detected, job: Job, *, wants_adapter: bool = False
) -> Opened:
    """Open a checkpoint. `wants_adapter` chooses, if it holds both a model and its adapter."""
    found = location if isinstance(location, Detected) else detect(location, job)
    source, layout, evidence, gathered = found
    job = (_with_implied(job, gathered) if gathered else job).claiming(layout.settings)
    checkpoint = layout.open(source, job)
    selection = source.selection if isinstance(source, WeightSource) else None
    dropped = apply_selection(checkpoint, selection, job.notes) if selection else {}
    if checkpoint.weights:
        refuse_ambiguous(checkpoint.weights, job.notes, reads_values=job.reads_values)
    if _holds_an_adapter(layout, checkpoint):
        from refold.layouts.peft.layout import LAYOUT as PEFT
        from refold.pipeline import unmerged

        job = job.claiming(SETTINGS)
        if wants_adapter or unmerged.is_adapter_alone(checkpoint, job.options):
            layout, evidence = PEFT, "it holds LoRA factors"
            job, checkpoint = (
                job.claiming(layout.settings),
                unmerged.adapter_checkpoint(checkpoint, job),
            )
    trainer = gathered.trainer if gathered else None
    return Opened(layout, evidence, checkpoint, job, trainer, dropped)


def _with_implied(job: Job, gathered: Gathered) -> Job:
    """Return the job with what a trainer's files say in place of `--set`."""
    options = replace(job.options, set={**gathered.settings, **job.options.set})
    return replace(job, options=options).claiming(gathered.settings)


def _holds_an_adapter(layout: Layout[Any], checkpoint: Checkpoint) -> bool:
    """Return whether a model's checkpoint is the state dict of a PEFT model."""
    one_model = layout.kind == "model" and len(checkpoint.ranks) == 1
    return one_model and any(map(_PEFT_FACTOR.search, checkpoint.ranks[0]))


def read_content(opened: Opened, *, base_towers: bool = True) -> Model | Adapter:
    """Return what a checkpoint holds, with a tied head dropped and widened tensors narrowed."""
    job, source = opened.job, opened.checkpoint.source
    if isinstance(source.folder, MemoryFolder) and opened.checkpoint.weights:
        refuse_placeholders(opened.checkpoint.weights, source.name)  # this asks for every shape
    content = _read_whole(opened.layout, opened.checkpoint, job)
    content = replace(content, files=without(content.files, [*LAYOUT_FILES, *TRAINER_FILES]))
    report_findings(opened.checkpoint.source, job.notes)
    if job.base:
        used = isinstance(content, Model) and needs_base_tokenizer(content)
        report_findings(job.base.source, job.notes, used=used)
    if opened.checkpoint.weights:
        refuse_unproven(content, opened.checkpoint.weights, job.notes)
    if isinstance(content, Model):
        content = with_source_card(content, opened.checkpoint.source, job.notes)
        content = with_ties_and_narrowing(with_base_tokenizer(content, job), job)
        if job.base:
            from refold.pipeline.base_parts import with_base_parts

            towers = base_towers and not job.options.text_only
            return with_base_parts(content, opened.checkpoint, job, towers=towers)
    return content


def _read_whole(layout: Layout[Any], checkpoint: Checkpoint, job: Job) -> Model | Adapter:
    """Read a checkpoint, with its base's tensors in place of any that an `hf` run did not save."""
    if layout.name == HF and "score.weight" in checkpoint.ranks[0]:
        from refold.pipeline.scorers import correct_class

        checkpoint = correct_class(checkpoint, job)
    if not job.base or layout.name != HF or _holds_an_adapter(layout, checkpoint):
        return _read(layout, checkpoint, job)
    from refold.pipeline.frozen import fill_from_base

    try:
        content = _read(layout, checkpoint, job)
    except MisfitError:
        if (whole := fill_from_base(checkpoint, job)) is None:
            raise
        return _read(layout, whole, job)
    by_name = isinstance(content, Model) and not content.family and not content.refusal
    whole = fill_from_base(checkpoint, job) if by_name else None
    return _read(layout, whole, job) if whole else content


def _read(layout: Layout[Any], checkpoint: Checkpoint, job: Job) -> Model | Adapter:
    if _holds_an_adapter(layout, checkpoint):
        from refold.pipeline.unmerged import read_merged

        return read_merged(layout, checkpoint, job)
    content: Model | Adapter = layout.read(checkpoint, job)
    return content


def _base(location: Location, options: Options, reads_values: bool) -> Base:
    source = locate(location, headers_only=True)
    own = in_house_layout(source, [options.to, options.from_])

    @cache
    def load() -> Model:
        job = Job(reads_values=reads_values)
        found = Detected(locate(location, headers_only=not reads_values), *own) if own else location
        content = read_content(open_source(found, job))
        if not isinstance(content, Model):
            raise RefoldError(f"--base {source.name}: is an adapter, and a model is needed.")
        return content

    donor = source.file == "adapter_config.json" or (
        not source.file and source.folder.has("adapter_config.json")
    )
    if donor and not source.folder.has("config.json"):
        return Base(source, None, load)
    named = Source(source.folder, "config.json") if donor else source
    found = Detected(source, *own) if own else detect(named, Job())
    described = found.layout.describe(source if donor else found.source, Job(reads_values=False))
    if not isinstance(described, Model):
        return Base(source, None, load)
    own_class = described.origin.config if _has_own_class(described, found.layout) else None
    return Base(source, replace(described, tensors={}, extras={}), load, own_class)


def _has_own_class(model: Model, layout: Layout[Any]) -> bool:
    """Return whether a model may have transformers' names, and no class that refold knows."""
    stated = model.origin.config
    if not stated or "model_type" not in stated or is_wrapper(stated):
        return False
    if layout.name == HF:
        return model.family is None or find_own_class(model) is not None
    return layout.has_stock_names
