"""Giving a model that was trained as a stock family the class of its in-house base again."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from refold.basics.errors import listed
from refold.containers.documents import Document
from refold.layouts.common import hf_folder
from refold.layouts.common.hf_model import HF
from refold.model.job import Job
from refold.model.mapping.assembly import DERIVED_BUFFERS
from refold.model.mapping.slots import slots
from refold.model.model import Model
from refold.model.roles import HEAD
from refold.spellings.hf import expert_forms, hf_table
from refold.tokenizers.side_files import has_code, with_code_of

IDENTITY = ("architectures", "auto_map", "model_type")
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class OwnClass(NamedTuple):
    """What the base's code needs of an `hf` output."""

    config: Document  # the base's
    form: str | None  # of the experts
    misfits: list[str]  # the sizes and modules in which the base differs from the model

    def complete(self, stock: Document) -> Document:
        """Return a stock config with the class's names."""
        kept = {key: value for key, value in stock.items() if key not in IDENTITY}
        return {key: self.config[key] for key in IDENTITY if key in self.config} | kept


def find_lost_class(model: Model, job: Job) -> OwnClass | None:
    """Return the base's own class, if the model has lost it on the way through another layout."""
    base, family = job.base, model.family
    has_config = model.origin.layout == HF and model.origin.config is not None
    if not (base and base.own_class and family) or has_config or "model_type" in job.options.set:
        return None
    if model.wrapper or family.own_code or family.plain or not family.spellings(HF):
        return None
    sizes = _other_sizes(model, base.own_class)
    if not base.has_weights:
        return OwnClass(base.own_class, None, sizes)
    stored, asked = _modules(hf_folder.stored_names(base.source)), job.options.experts
    forms: list[str | None] = [form for form in expert_forms(family) if asked in (None, form)]
    misfits = {form: _other_modules(model, form, stored) for form in forms or [None]}
    form = min(misfits, key=lambda form: len(misfits[form]))
    return OwnClass(base.own_class, form, sizes + misfits[form])


def _other_sizes(model: Model, config: Document) -> list[str]:
    """Return the sizes that a config states otherwise. A run may have added tokens."""
    sizes = {size for part in model.known_family.parts for size in part.axes.values()}
    keys = (key for key in config if key in sizes and key != "vocab_size")
    return [key for key in keys if config[key] not in (None, model.facts.get(key))]


def _other_modules(model: Model, form: str | None, stored: set[str]) -> list[str]:
    """Return the modules that only the model has, or only the base. Either may tie its head."""
    table = hf_table(model.known_family, form)
    found = slots(table, model.with_head().tensors, model.geometry, model.layers)
    own = _modules([*(slot.name for slot in found), *model.extras])
    head = _modules(slot.name for slot in found if slot.keys == (HEAD,))
    return sorted((own ^ stored) - head)


def _modules(names: Iterable[str]) -> set[str]:
    """Return the modules of these tensors with no numbers, so scales and depth do not count."""
    weights = (name for name in names if not name.endswith(DERIVED_BUFFERS))
    return {_NUMBER.sub("N", name.rpartition(".")[0] or name) for name in weights}


def restore_class(model: Model, job: Job) -> tuple[Model, OwnClass | None]:
    """Return the model with its base's code, and that class if the model is to have it."""
    own, base = find_lost_class(model, job), job.base.described if job.base else None
    if own is None:
        return with_code_of(base, model) if _lacks_its_code(model, job) else model, None
    kind = f"{(own.config.get('architectures') or [own.config.get('model_type')])[0]!s:.60}"
    if own.misfits:
        job.notes.add(
            "warning",
            f"The result is a stock {model.known_family.architecture}, and not the base's {kind} "
            f"({own.config.get('model_type')!s:.60}), since the two differ in "
            f"{listed(own.misfits)}. A layout file can give other names.",
        )
        return model, None
    assert job.base
    if job.base.has_weights:
        job.notes.add("info", f"The result has the base's own class, {kind}.")
    else:
        text = "The base has no weights that would show that its code uses the stock names"
        job.notes.caveat("own_code", f"The result has the base's own class, {kind}. {text}.")
    return with_code_of(base, model), own


def _lacks_its_code(model: Model, job: Job) -> bool:
    """Return whether a run has the config of its base's own class, and saved none of its code."""
    own, stated = job.base and job.base.own_class, model.origin.config or {}
    is_same = own and "auto_map" in own and stated.get("auto_map") == own["auto_map"]
    return bool(is_same) and model.origin.layout == HF and not has_code(model.files)
