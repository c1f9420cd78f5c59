"""MTP layers use the model's own embedding and head, of which some releases store copies."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.model.job import Base, Job
from refold.model.model import Model
from refold.model.roles import EMBED, HEAD, Key
from refold.model.traits import Trait
from refold.spellings.hf import in_hf
from refold.tensors.computed import same_values

COPIES = "prediction_copies"  # among refold's own arguments: the roles that the source had
_ORIGINALS = {"next_embed": EMBED, "next_head": HEAD}


def without_copies(model: Model, job: Job) -> tuple[Model, list[str]]:
    """Return the model less the copies, and their roles."""
    originals, kept = model.with_head().tensors, dict(model.tensors)
    copies = [key for key in model.tensors if key.role in _ORIGINALS]
    for key in copies:
        copy, original = kept.pop(key), originals[_ORIGINALS[key.role]]
        if job.reads_values and not same_values(copy, original):
            text = "Replaced by the model's own embedding and head, which Megatron uses there"
            job.notes.add("lossy", text, str(key))
    return replace(model, tensors=kept), sorted({key.role for key in copies})


def find_copies(model: Model, stated: object, base: Base | None) -> Collection[str]:
    """Return the roles of the copies that a run's source had, or else that releases have."""
    if isinstance(stated, list):
        return stated
    if base and any(_copies(model)):
        with suppress(RefoldError):  # it need have no more than a config
            if held := [key.role for key in base.load().tensors if key.layer == model.layers]:
                return _ORIGINALS.keys() & held
    hf = in_hf(model.known_family)  # layers that continue the numbers of the others have them
    return () if hf.mtp_prefix or any("{mtp" in name for name in hf.rows) else _ORIGINALS


def with_copies(model: Model, roles: Collection[str]) -> Model:
    """Return the model with these copies."""
    originals = model.with_head().tensors
    wanted = (key for key in _copies(model) if key.role in roles)
    return replace(
        model, tensors=model.tensors | {k: originals[_ORIGINALS[k.role]] for k in wanted}
    )


def _copies(model: Model) -> Iterator[Key]:
    layers = {key.layer for key in model.tensors if Trait.MTP in model.traits(key)}
    keys = (Key(role, layer) for layer in sorted(filter(None, layers)) for role in _ORIGINALS)
    return filter(model.geometry.get, keys)
