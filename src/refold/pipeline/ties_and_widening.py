"""The few choices that need values: is this head tied, does this norm narrow exactly."""

from dataclasses import replace

from refold.model.config import TIED
from refold.model.job import Job
from refold.model.mapping.widening import narrow_widened
from refold.model.model import Model
from refold.model.roles import EMBED, HEAD
from refold.tensors.computed import same_values


def with_ties_and_narrowing(model: Model, job: Job) -> Model:
    """Drop a head that is tied, and narrow what was widened.

    A job that reads no values leaves the model as it is stored, and says what is open.
    """
    if model.family is None:
        return model
    return _with_tie(narrow_widened(model, job.notes, reads_values=job.reads_values), job)


def _with_tie(model: Model, job: Job) -> Model:
    stated = model.facts.get(TIED)
    if HEAD not in model.tensors or not (stated or TIED in model.guessed):
        return model
    if not job.reads_values:
        job.notes.add("open", "The head is dropped as tied if it equals the embedding.")
        return model
    if same_values(model.tensors[HEAD], model.tensors[EMBED]):
        job.notes.add("info", "The stored head equals the embedding, so the model is tied.")
        tensors = {key: tensor for key, tensor in model.tensors.items() if key != HEAD}
        return replace(model, tensors=tensors).with_facts(tie_word_embeddings=True)
    if not stated:
        return model
    job.notes.caveat(TIED, "The config ties the head, but the stored one differs. It was kept.")
    return model.with_facts(tie_word_embeddings=False)
