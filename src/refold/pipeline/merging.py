"""`--lora`: reading each adapter, and merging them into a model in the order given."""

from dataclasses import replace

from refold.errors import RefoldError
from refold.job import Base, Job, Options
from refold.layouts.peft.config import CONFIG
from refold.lora import fusing, naming
from refold.lora.merge import Merge
from refold.model.adapter import SETTINGS, Adapter
from refold.model.model import Model
from refold.pipeline.registry import all_layouts
from refold.side_files import report_findings
from refold.storage.folder import Source
from refold.storage.locate import Location, locate


def merge_all(model: Model, job: Job) -> Model:
    merge = Merge(model, job)
    for location in job.options.lora:
        merge.add(_load(location, merge.model, job), str(location))
    return merge.result()


def _load(location: Location, model: Model, job: Job) -> Adapter:
    source = locate(location, headers_only=not job.reads_values)
    if not source.file and source.folder.has(CONFIG):  # even if a model lies beside it
        source = Source(source.folder, CONFIG)
    settings = {key: value for key, value in job.options.set.items() if key in SETTINGS}
    base = Base(source, replace(model, tensors={}, extras={}), lambda: model)
    own = Job(
        Options(set=settings), job.reads_values, base=base, notes=job.notes, layout_keys=SETTINGS
    )
    for layout in all_layouts():
        if layout.kind == "adapter" and layout.detect(source):
            adapter: Adapter = layout.read(layout.open(source, own), own)
            report_findings(source, job.notes)
            if not adapter.hf_names:
                fusing.require_base(adapter, f"merging a {layout.name} adapter")
            if model.family is None and adapter.base.family:
                return naming.with_names(adapter, naming.hf_spelling(adapter.base), own)
            return adapter
    raise RefoldError(f"--lora {source.name}: is not an adapter that refold recognises.")
