"""A trainer's whole PEFT state dict, which holds a model and its unmerged adapter together."""

from dataclasses import replace
from typing import Any

from refold.basics.errors import RefoldError
from refold.layouts.common import hf_folder
from refold.layouts.common.layout import Checkpoint, Layout
from refold.layouts.peft import state_dict
from refold.layouts.peft.layout import LAYOUT as PEFT
from refold.layouts.peft.layout import stated_config
from refold.lora.merge import Merge
from refold.model.adapter import ALPHA, INITIALIZATION, SETTINGS
from refold.model.job import Base, Job
from refold.model.model import Model
from refold.model.options import Options
from refold.model.text_facts import vocabulary_size
from refold.pipeline.ties_and_widening import with_ties_and_narrowing
from refold.storage.folder import Source


def adapter_job(source: Source, model: Model, job: Job) -> Job:
    """Return a job for reading an adapter of `model`."""
    settings = {key: value for key, value in job.options.set.items() if key in SETTINGS}
    base = Base(source, replace(model, tensors={}, extras={}), lambda: model)
    return Job(
        Options(set=settings), job.reads_values, base=base, notes=job.notes, layout_keys=SETTINGS
    )


def adapter_checkpoint(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Return the adapter alone, as the `peft` layout opens one."""
    [stored] = hf_folder.without_training_state(checkpoint, job.notes)
    config = stated_config(checkpoint.source)
    base = job.base.described if job.base else None
    tensors = state_dict.adapter_part(stored, config or {}, vocabulary_size(base) if base else None)
    # Its training state is gone already, and what its files leave in doubt is not.
    weights = checkpoint.weights and replace(checkpoint.weights, training_state=set())
    return Checkpoint(checkpoint.source, [tensors], config, weights)


def is_adapter_alone(checkpoint: Checkpoint, options: Options) -> bool:
    """Return whether the frozen weights were left out, and the adapter's scale is known."""
    return _is_scaled(checkpoint, options) and not state_dict.holds_frozen(checkpoint.ranks[0])


def read_merged(layout: Layout[Any], checkpoint: Checkpoint, job: Job) -> Model:
    """Return the model with its adapter merged, or as it is stored if the scale is unknown."""
    where = checkpoint.source.name
    if not _is_scaled(checkpoint, job.options):
        return _read_as_stored(layout, checkpoint, job)
    [stored] = hf_folder.without_training_state(checkpoint, job.notes)
    # Whatever PiSSA and its kin did to the base, and any bias that was trained, is in `frozen`.
    config = (stated_config(checkpoint.source) or {}) | {INITIALIZATION: True}
    own = Checkpoint(checkpoint.source, [state_dict.adapter_part(stored, {}, None)], config)
    frozen = replace(checkpoint, ranks=[state_dict.base_part(stored, where)])
    model = with_ties_and_narrowing(layout.read(frozen, job), job)
    merge = Merge(model, job)
    adapter = PEFT.read(own, adapter_job(checkpoint.source, model, job))
    merge.add(replace(adapter, files={}), where)
    job.notes.add("info", "Merged the adapter that the source holds. --to peft writes it alone.")
    return merge.result()


def _read_as_stored(layout: Layout[Any], checkpoint: Checkpoint, job: Job) -> Model:
    text = (
        f"{checkpoint.source.name}: holds an unmerged LoRA adapter, under names that transformers "
        f"does not load. To merge it, put its adapter_config.json beside it, or give the alpha "
        f"that it was trained with: --set {ALPHA}=N. Add --to peft for the adapter alone."
    )
    try:
        model: Model = layout.read(checkpoint, job)
    except RefoldError as error:
        raise RefoldError(text) from error
    job.notes.refuse(ALPHA, text)
    return model


def _is_scaled(checkpoint: Checkpoint, options: Options) -> bool:
    return ALPHA in options.set or stated_config(checkpoint.source) is not None
