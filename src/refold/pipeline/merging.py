"""`--lora`: reading each adapter, and merging them into a model in the order given."""

from dataclasses import replace

from refold.basics.errors import RefoldError, TransientError
from refold.containers.weight_set import WeightSource
from refold.layouts.common.rank_files import whole_grid
from refold.layouts.peft.config import CONFIG
from refold.lora import fusing, naming
from refold.lora.merge import Merge
from refold.model.adapter import Adapter
from refold.model.job import Job
from refold.model.model import Model
from refold.pipeline.cards import merged_card, source_card
from refold.pipeline.completeness import refuse_unproven
from refold.pipeline.reading import Opened, open_source
from refold.pipeline.registry import all_layouts
from refold.pipeline.trainers import gather
from refold.pipeline.unmerged import adapter_job
from refold.pipeline.weighted import locate_with_weight
from refold.storage.folder import Source
from refold.tokenizers.side_files import report_findings


def merge_all(model: Model, job: Job) -> Model:
    merge, cards = Merge(model, job), []
    for location in job.options.lora:
        source, weight = locate_with_weight(location, "--lora", headers_only=not job.reads_values)
        adapter = _load(whole_grid(source), merge.model, job)
        merge.add(adapter, source.name, weight)
        cards.append(source_card(source, adapter.files, job.notes))
    return replace(merge.result(), card=merged_card(model.card, cards, job.output_name))


def _load(source: Source, model: Model, job: Job) -> Adapter:
    opened = _open_adapter(source, adapter_job(source, model, job))
    layout, own = opened.layout, opened.job
    adapter: Adapter = layout.read(opened.checkpoint, own)
    report_findings(opened.checkpoint.source, job.notes)
    if weights := opened.checkpoint.weights:
        refuse_unproven(adapter, weights, job.notes)
    if not adapter.hf_names:
        fusing.require_base(adapter, f"merging a {layout.name} adapter")
    if model.family is None and adapter.base.family:
        return naming.with_names(adapter, naming.hf_spelling(adapter.base), own)
    return adapter


def _open_adapter(source: Source, job: Job) -> Opened:
    """Open an adapter's own files, even beside a model, or else a trainer's state dict of one."""
    if not gather(WeightSource(source.folder, source.file), None):
        has_config = not source.file and source.folder.has(CONFIG)
        named = Source(source.folder, CONFIG) if has_config else source
        for layout in all_layouts():
            if layout.kind == "adapter" and (evidence := layout.detect(named)):
                return Opened(layout, evidence, layout.open(named, job), job)
    refusal = f"--lora {source.name}: is not an adapter that refold recognises."
    try:
        opened = open_source(source, job, wants_adapter=True)
    except TransientError:
        raise
    except RefoldError as error:
        raise RefoldError(f"{refusal}\n{error}") from error
    if opened.layout.kind != "adapter":
        raise RefoldError(f"{refusal} It holds no LoRA factors.")
    return opened
