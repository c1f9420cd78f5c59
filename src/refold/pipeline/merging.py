"""`--lora`: reading each adapter, and merging them into a model in the order given."""

import os
import re
from dataclasses import replace

from refold.basics.errors import RefoldError, TransientError
from refold.layouts.common.rank_files import whole_grid
from refold.layouts.peft.config import CONFIG
from refold.lora import fusing, naming
from refold.lora.merge import Merge
from refold.model.adapter import SETTINGS, Adapter
from refold.model.job import Base, Job
from refold.model.model import Model
from refold.model.options import Options
from refold.pipeline.cards import merged_card, source_card
from refold.pipeline.registry import all_layouts
from refold.storage.folder import Source
from refold.storage.locate import Location, local_path, locate
from refold.storage.public_names import public_form
from refold.tokenizers.side_files import report_findings

_WEIGHTED = re.compile(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", re.ASCII | re.DOTALL)
_HOST = re.compile(r".*://[^/]*")  # a number after this is a port
_HEAVIEST = 1000


def merge_all(model: Model, job: Job) -> Model:
    merge, cards = Merge(model, job), []
    for location in job.options.lora:
        source, weight = _source_and_weight(location, not job.reads_values)
        adapter = _load(whole_grid(source), merge.model, job)
        merge.add(adapter, source.name, weight)
        cards.append(source_card(source, adapter.files, job.notes))
    return replace(merge.result(), card=merged_card(model.card, cards))


def adapter_job(source: Source, model: Model, job: Job) -> Job:
    """Return a job for reading an adapter of `model`."""
    settings = {key: value for key, value in job.options.set.items() if key in SETTINGS}
    base = Base(source, replace(model, tensors={}, extras={}), lambda: model)
    return Job(
        Options(set=settings), job.reads_values, base=base, notes=job.notes, layout_keys=SETTINGS
    )


def _source_and_weight(location: Location, headers_only: bool) -> tuple[Source, float]:
    """Split `ADAPTER:WEIGHT`, unless something exists under the whole name."""
    text = os.fspath(location)
    match = _WEIGHTED.fullmatch(text)
    if not match or _HOST.fullmatch(match[1]) or os.path.lexists(local_path(text)):
        return locate(location, headers_only=headers_only), 1.0
    if "://" in text and (whole := _existing(text)):
        return whole, 1.0
    if abs(weight := float(match[2])) > _HEAVIEST:
        remedy = f"give a weight between -{_HEAVIEST} and {_HEAVIEST}"
        raise RefoldError(f"--lora {public_form(match[1])}: {remedy}.")
    return locate(match[1], headers_only=headers_only), weight


def _existing(url: str) -> Source | None:
    try:
        source = locate(url)
        return source if source.file or source.folder.has(CONFIG) else None
    except TransientError:
        raise
    except RefoldError:
        return None


def _load(source: Source, model: Model, job: Job) -> Adapter:
    if not source.file and source.folder.has(CONFIG):  # even if a model lies beside it
        source = Source(source.folder, CONFIG)
    own = adapter_job(source, model, job)
    for layout in all_layouts():
        if layout.kind == "adapter" and layout.detect(source):
            adapter: Adapter = layout.read(layout.open(source, own), own)
            report_findings(source, job.notes)
            if not adapter.hf_names:
                fusing.require_base(adapter, f"merging a {layout.name} adapter")
            if model.family is None and adapter.base.family:
                return naming.with_names(adapter, naming.hf_spelling(adapter.base), own)
            return adapter
    raise RefoldError(
        f"--lora {source.name}: is not an adapter that refold recognises. If it is a trainer's "
        "whole state dict, give it as the source instead."
    )
