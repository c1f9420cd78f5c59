"""Adapters that bring a classifier to a model that has another head, or other labels."""

from refold.basics.errors import RefoldError, listed
from refold.model.adapter import Adapter, Target
from refold.model.mapping.slots import slots
from refold.model.model import Model
from refold.model.parts.heads import LABELS, SCORE, label_names
from refold.spellings import heads
from refold.spellings.hf import hf_table

CLASS_ENDINGS = {  # by PEFT's task_type
    "SEQ_CLS": heads.SEQUENCE,
    "TOKEN_CLS": heads.TOKEN,
    "QUESTION_ANS": "ForQuestionAnswering",
}


def hf_name(model: Model, target: Target) -> str:
    """Return transformers' name for a tensor of a head."""
    if isinstance(target, str):
        return target
    found = slots(hf_table(model.known_family), [target], model.geometry, model.layers)
    return found[0].name if found else str(target)


def as_trained(base: Model, adapter: Adapter) -> Model:
    """Return `base` with the head that an adapter, still in transformers' names, was trained on."""
    ending = CLASS_ENDINGS.get(str(adapter.description.get("task_type")))
    family = heads.variant(base.known_family, ending) if ending else base.family
    if family is None or SCORE.role not in family.roles:
        return base
    model = base if family is base.family else heads.with_variant(base, family)
    scores = adapter.saved.get(hf_name(model, SCORE))
    if scores is None:
        return base
    if scores.rows == model.facts[LABELS] and model is base:
        return base
    names = label_names(
        {LABELS: scores.rows} if scores.rows != model.facts[LABELS] else model.facts
    )
    return heads.with_variant(model, family, names)


def with_head_of(model: Model, adapter: Adapter, where: str) -> Model | None:
    """Return the model with an adapter's head, and without the tensors that this brings.

    None if the model has that head already.
    """
    trained = adapter.base
    if not (model.family and trained.family and SCORE in adapter.saved):
        return None
    if trained.family is model.family and trained.facts[LABELS] == model.facts[LABELS]:
        return None
    result = heads.with_variant(model, trained.family, label_names(trained.facts))
    held = {*result.tensors, *adapter.saved}
    if lacking := [str(key) for key in result.implied_keys() if key not in held]:
        raise RefoldError(
            f"{where}: was trained with {listed(lacking)}, which neither it nor this model holds. "
            "Training began with random values there, so merge it into the model that was trained."
        )
    return result
