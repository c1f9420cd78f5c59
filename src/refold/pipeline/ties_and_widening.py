"""The few choices that need values: is this head tied, does this norm narrow exactly."""

from dataclasses import replace

import numpy as np

from refold.job import Job
from refold.layouts.common.resolve_config import NORMALIZED_HEAD
from refold.lazy.codec import BF16, F16, F32, F64, DType
from refold.lazy.computed import Cast, Computed, same_values
from refold.lazy.index import Array, Index, pick
from refold.lazy.tensor import Tensor
from refold.model.config import TIED
from refold.model.model import Model
from refold.model.roles import EMBED, HEAD


def with_ties_and_narrowing(model: Model, job: Job) -> Model:
    """A job that reads no values leaves the model as it is stored, and says what is open."""
    return _settle_head(_narrow(model, job), job) if model.family else model


def _narrow(model: Model, job: Job) -> Model:
    widened = [key for key in model.widened if model.tensors[key].codec == F32]
    if not widened or model.dtype in (F32, F64):
        return model
    if not job.reads_values:
        text = f"{len(widened)} F32 tensors go back to {model.dtype.name} where that is exact."
        job.notes.add("open", text)
        return model
    tensors = dict(model.tensors)
    for key in widened:
        # A quantized model does not say which 16-bit type it was made from.
        for codec in (model.dtype, *((BF16, F16) if model.main_codec.quantized else ())):
            narrow = Cast(tensors[key], codec, str(key))
            if same_values(tensors[key], narrow):
                tensors[key] = narrow
                break
    return replace(model, tensors=tensors)


def _settle_head(model: Model, job: Job) -> Model:
    stated = model.facts[TIED]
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
    job.notes.add("warning", "The config ties the head, but the stored one differs. It was kept.")
    return model.with_facts(tie_word_embeddings=False)


def bake_head(model: Model, job: Job) -> Model:
    """Baichuan 2 normalises the rows of its head at run time; other models need that done."""
    if not model.family or not model.config.get(NORMALIZED_HEAD):
        return model
    job.notes.add("lossy", "Normalised the rows of the head, which rounds and cannot be undone.")
    config = {key: value for key, value in model.config.items() if key != NORMALIZED_HEAD}
    head = _unit_rows(model.with_head().tensors[HEAD])
    return replace(model, config=config | {TIED: False}, tensors=model.tensors | {HEAD: head})


def _unit_rows(head: Tensor) -> Tensor:
    def compute(rows: Index, cols: Index, dtype: DType) -> Array:
        values = head.read(rows, range(head.cols), F32.dtype)
        lengths = np.sqrt(np.square(values, dtype=np.float64).sum(axis=1, keepdims=True))
        values /= np.maximum(lengths, 1e-12).astype(np.float32)
        return pick(values, 1, cols, 0)

    return Computed(head.shape, head.codec, compute)
