"""Whether transformers runs an `hf` output as the model that it was made from."""

from dataclasses import replace

from refold.catalog import family_of
from refold.catalog.wrappers import is_wrapper
from refold.containers.documents import read_json
from refold.layouts.common.hf_model import HF, misread_forms
from refold.layouts.common.reconcile import Engine, find_broken, reconcile
from refold.model.assumptions import as_assumptions
from refold.model.config import Facts
from refold.model.job import Job
from refold.model.model import Model
from refold.spellings.hf import EXPERT_FORM, WRAPPED, expert_forms, in_hf


def as_transformers_runs(model: Model, form: str | None, job: Job) -> Model:
    """Return the model to write, with its experts in this form. What cannot be right is refused."""
    if model.family is None:
        return model
    notes, copying = job.notes, model.origin.layout == HF
    misread, released = misread_forms(model), next(iter(expert_forms(model.family)), None)
    if job.options.experts and (text := misread.get(str(form))):
        # Trainers and servers ask for this form, and the flag has no other purpose.
        notes.add("warning", f"transformers {text}. For that, leave out --experts.")
        notes.edited("--experts")
    elif released in misread and form != released and not (copying or job.options.experts):
        text = f"The experts are stored {form}, which suits transformers, and vLLM cannot load."
        notes.caveat("experts", f"{text} For vLLM, give --experts {released}.")
    tokenizer = model.files.get("tokenizer_config.json")
    if tokenizer and not copying and "auto_map" in read_json(tokenizer):
        text = "The model loads without remote code, but its tokenizer still names some."
        notes.add("warning", text)
    lost_wrapper = is_wrapper(model.origin.config) and not model.wrapper
    if copying and not (job.fact_overrides or lost_wrapper or model.origin.config is None):
        return model  # whatever ran the source runs this too
    assumes = {
        name: each for name, each in in_hf(model.family).assumes.items() if name != "experts"
    }
    came_bare = copying and not is_wrapper(model.origin.config)  # its own code loads it
    context = {EXPERT_FORM: form, WRAPPED: bool(model.wrapper or came_bare)}
    for name, each in find_broken(model, assumes, **context).items():
        if each.instead and (kin := _as_kin(model, each.instead)):
            notes.mended(
                name, f"transformers {each.text}, so it became a {kin.known_family.name} model."
            )
            return kin
        notes.refuse(name, f"transformers {each.text}.")
    values = {name: each for name, each in as_assumptions(assumes).items() if not each.broken}
    if values:
        reconcile(model, Engine("transformers", HF, values, False), lambda each: each, notes)
    return model


def _as_kin(model: Model, facts: Facts) -> Model | None:
    """Return the model in the family that these facts name, if it computes the same there."""
    family = model.known_family
    stated = {
        key: model.facts[key] for key in (*family.defaults, "num_key_value_heads", "head_dim")
    }
    config = {k: v for k, v in (model.config | stated).items() if k != "architectures"} | dict(
        facts
    )
    kin = replace(
        model, family=family_of(config), config=config, origin=replace(model.origin, config=None)
    )
    return kin if (kin.maths, kin.geometry) == (model.maths, model.geometry) else None
