"""How a model's config follows the whole tensors that an adapter brings."""

import re

from refold.basics.errors import RefoldError
from refold.lora.heads import CLASS_ENDINGS
from refold.lora.stored_names import in_a_layer
from refold.model.adapter import UNGATHERED, Adapter, Target
from refold.model.config import Config
from refold.model.layer_names import TEXT_SECTIONS
from refold.model.model import Model
from refold.model.text_facts import vocabulary_size
from refold.tensors.tensor import Tensor

_TASK_HEADS = ("score", "classifier", "classifier.out_proj", "qa_outputs")


def with_new_size(
    model: Model, target: Target, old: Tensor, new: Tensor, adapter: Adapter, where: str
) -> Model:
    """Return the model with the vocabulary or the labels of `new`. Nothing else may change."""
    lengths = (*old.shape[:1], *new.shape[:1])  # the other end may have changed the config already
    tokens = vocabulary_size(model) in lengths
    labels = str(target).rpartition(".")[0].endswith(_TASK_HEADS)
    alike = old.shape and new.shape and old.shape[1:] == new.shape[1:]
    if in_a_layer(target) or not (alike and (tokens or labels)):
        flattened = len(new.shape) == 1 < len(old.shape)
        raise RefoldError(
            f"{where}: replaces {target}, which is {list(old.shape)}, by {list(new.shape)}. "
            + (UNGATHERED if flattened else "It was trained on another model.")
        )
    if not tokens:
        return with_new_head(model, str(target), new, adapter)
    return with_text_facts(model, vocab_size=new.shape[0])


def with_text_facts(model: Model, **changes: object) -> Model:
    """Return the model with facts changed in its language model's config, wherever that lies."""
    key = next((key for key in TEXT_SECTIONS if isinstance(model.config.get(key), dict)), None)
    if key is None:
        return model.with_facts(**changes)
    shared = {name: value for name, value in changes.items() if name in model.config}
    return model.with_facts(**shared, **{key: model.config[key] | changes})


def with_new_head(model: Model, name: str, tensor: Tensor, adapter: Adapter) -> Model:
    ending = CLASS_ENDINGS.get(str(adapter.description.get("task_type")))
    if model.config and name.endswith("lm_head.weight"):
        return model.with_facts(tie_word_embeddings=False)
    if not (model.config and ending and name.removesuffix(".weight").endswith(_TASK_HEADS)):
        return model
    facts: Config = {}
    labels = model.config.get("id2label")
    if not isinstance(labels, dict) or len(labels) != tensor.rows:
        facts["id2label"] = {str(number): f"LABEL_{number}" for number in range(tensor.rows)}
        facts["label2id"] = {f"LABEL_{number}": number for number in range(tensor.rows)}
    if isinstance(classes := model.config.get("architectures"), list) and classes:
        stem = re.sub(r"(For[A-Z]\w*|LMHeadModel|Model)$", "", str(classes[0]))
        facts["architectures"] = [stem + ending]
    return model.with_facts(**facts)
