"""A multimodal model's other towers, which lie beside a `language_model`.

Megatron-Bridge builds some of megatron-core's modules. It keeps the others as transformers has
them, and slime keeps all so. A tower's spelling has no rows where it is transformers' own.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace

from refold.basics.errors import RefoldError, listed
from refold.catalog import multimodal_of, wrappers
from refold.catalog.tower_layouts import take_towers_apart, tower_entries, with_stored_towers
from refold.catalog.towers import (
    TEXT_ONLY,
    plain_tower_name,
    towers_of,
    with_towers,
    without_unused,
)
from refold.containers.documents import Document
from refold.layouts.common.reconcile import Engine, reconcile
from refold.layouts.megatron.config import Unsupported
from refold.model.job import Base, Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model, Wrapper
from refold.model.multimodal import TEXT
from refold.spellings.megatron.cuts import BUILT_TOWERS
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors

WHOLE_CONFIG = "multimodal_config"  # among refold's own arguments, as JSON
_NAME = "megatron"
_OF_THE_FILES = ("quantization_config", "_name_or_path", "auto_map", "torch_dtype", "dtype")


def take_apart(whole: Model, notes: Notes, *, slime: bool) -> tuple[Model, list[Entry]]:
    """Return a model without the tensors that nothing runs, and those of its towers."""
    if not whole.towers:
        return whole, []
    if whole.known_family.head:
        raise RefoldError(f"The {_NAME} layout holds no tower beside a value head. {TEXT_ONLY}")
    model, towers = take_towers_apart(whole, _NAME, notes)
    entries = []
    for tower in towers:
        family = tower.known_family
        spelling = family.spelling(_NAME)
        if spelling.rows and not slime:
            engine = Engine(f"Megatron-Bridge's {family.name} tower", _NAME, spelling.assumes)
            reconcile(tower, engine, lambda each: each, notes)
            entries += tower_entries(tower, _NAME)
        else:
            root, own = "model." if slime else "", tower_entries(tower, "hf")
            entries += [replace(entry, name=root + plain_tower_name(entry.name)) for entry in own]
    return model, entries


def describe_whole(model: Model) -> str:
    """Return a multimodal model's whole config, so that the way back needs no `--base`."""
    outer, inner = wrappers.without_language(model), model.config_as_saved()
    nested = replace(model, wrapper=Wrapper(_of_the_model(outer), TEXT, ()))
    return json.dumps(wrappers.around(nested, _of_the_model(inner)))


def _of_the_model(config: Document) -> Document:
    return {
        key: _of_the_model(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _OF_THE_FILES
    }


def put_together(model: Model, stored: Tensors, job: Job) -> Model:
    """Return a run's language model inside the multimodal model of its base, with these towers."""
    if not stored:
        return model
    if job.options.text_only:
        for name in stored:
            job.notes.add("lossy", "Dropped by --text-only", name)
        job.notes.edited("--text-only")
        return model
    outer = job.base and job.base.described and job.base.described.origin.config
    has_them = f"The run has a tower ({listed(stored, 2)})"
    if not (job.base and outer and wrappers.is_wrapper(outer)):
        raise Unsupported(
            f"{has_them}, which its arguments do not describe. Give the multimodal model that it "
            f"began from, or a folder with its config, with --base. Or: {TEXT_ONLY}"
        )
    if model.known_family.head:
        raise Unsupported(f"{has_them} beside a value head. {TEXT_ONLY}")
    whole = _with_either_form(model, outer, stored)
    wrapper = replace(wrappers.wrapper_in(outer), from_base=True)
    return _named_as_base(without_unused(replace(whole, wrapper=wrapper)), job.base)


def _with_either_form(model: Model, outer: Document, stored: Tensors) -> Model:
    kind = multimodal_of(outer)
    towers = kind.towers_in(outer) if kind else []
    if not (kind and towers and all(tower.spellings(_NAME) for tower in towers)):
        name = outer.get("model_type")
        raise Unsupported(f"refold knows no towers of a {name!s:.60} in Megatron. {TEXT_ONLY}")
    if any(name.startswith(BUILT_TOWERS) for name in stored):
        plain = {plain_tower_name(name): tensor for name, tensor in stored.items()}
        return with_stored_towers(model, outer, _NAME, plain)
    # Earlier trainers kept Qwen3-VL's own module under Megatron-Bridge's word for it.
    named = {re.sub(r"^vision_model\.", "visual.", name): t for name, t in stored.items()}
    by_name = replace(model, wrapper=wrappers.wrapper_in(outer), extras=named)
    return with_towers(model, towers_of(without_unused(by_name)), kind, outer)


def _named_as_base(model: Model, base: Base) -> Model:
    """Return the model under its base's names, in which the versions of transformers differ."""
    with suppress(RefoldError):  # it need have no more than a config
        original = base.load()
        if model.wrapper and original.wrapper and original.origin.layout == "hf":
            names = {plain_tower_name(name): name for name in original.towers}
            extras = {names.get(plain_tower_name(n), n): t for n, t in model.extras.items()}
            wrapper = replace(model.wrapper, prefixes=original.wrapper.prefixes)
            return replace(model, wrapper=wrapper, extras=extras)
    return model
