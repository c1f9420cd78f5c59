"""Which keys of `--set` change what the source stated, and do not just supply what it lacks."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from refold.basics.errors import RefoldError, TransientError
from refold.containers.gguf.keys import ARCHITECTURE
from refold.containers.gguf.values import scalar
from refold.model.config import Config, with_version_4_keys
from refold.model.facts import SPECIAL_TOKENS
from refold.model.layer_names import text_config
from refold.model.mapping.assembly import MisfitError
from refold.model.model import Model
from refold.pipeline.prompting import read_templates
from refold.pipeline.reading import Opened
from refold.tokenizers.keys import HF_TEMPLATE
from refold.tokenizers.side_files import special_tokens


def report_overrides(model: Model, opened: Opened) -> None:
    """Record each edit, by comparing `model` with the source as it reads without the key."""
    job = opened.job
    settings, facts = job.options.set, job.fact_overrides
    read_with = list(settings if model.origin.metadata else facts)
    whole = _describe_without(read_with, opened, with_base=False) if read_with else model
    for key in dict.fromkeys([*read_with, *settings.keys() & {HF_TEMPLATE}]):
        # A source that cannot stand alone may still state this key.
        plain = whole or _describe_without([key], opened, with_base=True)
        if plain is None:
            continue
        if key == HF_TEMPLATE:
            changed = _default_template(plain) not in (None, settings[key])
        elif key in SPECIAL_TOKENS:
            stated = (text_config(plain.config), special_tokens(plain.files))
            changed = any(each.get(key) not in (None, settings[key]) for each in stated)
        else:
            changed = _changes_key(key, plain, model) or _changes_fact(key, plain, model)
        if changed:
            job.notes.edited(key)


def _describe_without(keys: Collection[str], opened: Opened, *, with_base: bool) -> Model | None:
    job = opened.job
    settings = {key: value for key, value in job.options.set.items() if key not in keys}
    job = replace(
        job,
        options=replace(job.options, set=settings),
        base=job.base if with_base else None,
        reads_values=False,
        notes=job.notes.blank(),
    )
    try:
        described: Model = opened.layout.describe(opened.checkpoint.source, job)
    except MisfitError as misfit:
        return misfit.model
    except TransientError:
        raise
    except RefoldError:
        return None
    return described


def _default_template(model: Model) -> object:
    try:
        return read_templates(model).get("default")
    except RefoldError:  # it has one, which is damaged
        return ""


def _changes_key(key: str, plain: Model, model: Model) -> bool:
    """Return whether a GGUF's own key had another value, or is new and changes the model."""
    before, after = plain.origin.metadata or {}, model.origin.metadata or {}
    if key in before:
        return key not in after or before[key].plain != after[key].plain
    is_structural = key.startswith(f"{scalar(after, ARCHITECTURE)}.")
    with suppress(RefoldError):
        return is_structural and key in after and plain.maths != model.maths
    return True  # an unknown architecture may have run with another default


def _changes_fact(key: str, plain: Model, model: Model) -> bool:
    """Return whether a fact had another value. A default counts, and a guess of refold's not."""
    top = key.partition(".")[0]
    if any(guess in (key, top) or guess.startswith(f"{key}.") for guess in plain.guessed):
        return False
    before, after = _facts(plain), _facts(model)
    return top in before and before[top] != after.get(top)


def _facts(model: Model) -> Config:
    with suppress(RefoldError):  # its family is unknown, or `--set` is what makes its config whole
        return model.config | model.facts
    return model.config | with_version_4_keys(text_config(model.config))
