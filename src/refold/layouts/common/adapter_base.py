"""What the job adds to an adapter's own files: the facts of its model, and its alpha."""

from dataclasses import replace

from refold.basics.errors import RefoldError, listed
from refold.layouts.common.resolve_config import describe
from refold.model.adapter import ALPHA, Adapter, checked_alpha
from refold.model.config import with_changes
from refold.model.job import Job
from refold.model.model import Model
from refold.tensors.notes import Notes

# Shapes do not show these, so a family's default could reorder rows wrongly without an error.
_NEEDED = ("hidden_size", "num_attention_heads", "num_hidden_layers")


def base_model(job: Job) -> Model:
    """Return the base model from `--base` and `--set`. It has no family if neither names one."""
    overrides = job.fact_overrides
    if job.base and (base := job.base.described):
        return replace(base, config=with_changes(base.config, overrides)) if overrides else base
    model = describe({}, job)
    if model.family and (missing := [key for key in _NEEDED if key not in overrides]):
        raise RefoldError(f"With no --base, --set must also give {listed(missing)}.")
    return model


def stated_alpha(stated: object, where: str, job: Job) -> float:
    alpha = checked_alpha(job.setting(ALPHA, stated), where)
    if stated and alpha != stated:
        job.notes.add("warning", f"{where}: --set replaced its alpha of {stated!r:.40} by {alpha}.")
        job.notes.edited(ALPHA)
    return alpha


def leave_files(adapter: Adapter, notes: Notes) -> None:
    """Report the side files that are left out, since they mean nothing to another layout."""
    for name in adapter.files:
        notes.add("info", "Left out, since the target has no use for these files", name)
