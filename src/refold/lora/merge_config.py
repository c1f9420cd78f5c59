"""How a model's config follows the whole tensors that an adapter brings."""

import re

from refold.errors import RefoldError
from refold.job import Job
from refold.lazy.tensor import Tensor
from refold.lora.merge_by_name import in_a_layer
from refold.model.adapter import Adapter, Target
from refold.model.config import Config
from refold.model.model import Model
from refold.model.roles import Key
from refold.side_files import has_tokenizer, with_tokenizer

_CLASS_ENDINGS = {  # by PEFT's task_type
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_TASK_HEADS = ("score", "classifier", "classifier.out_proj", "qa_outputs")


def resized(
    model: Model, target: Target, old: Tensor, new: Tensor, adapter: Adapter, where: str, job: Job
) -> Model:
    """Only a vocabulary or a number of labels may change."""
    lengths = (*old.shape[:1], *new.shape[:1])  # the other end may have changed the config already
    tokens = isinstance(target, Key) or model.config.get("vocab_size") in lengths
    labels = str(target).rpartition(".")[0].endswith(_TASK_HEADS)
    alike = old.shape and new.shape and old.shape[1:] == new.shape[1:]
    if in_a_layer(target) or not (alike and (tokens or labels)):
        raise RefoldError(
            f"{where}: replaces {target}, which is {list(old.shape)}, by {list(new.shape)}. "
            "It was trained on another model."
        )
    if not tokens:
        return with_new_head(model, str(target), new, adapter)
    job.notes.add("info", f"The vocabulary is now the adapter's, of {new.shape[0]:,} tokens.")
    if has_tokenizer(adapter.files):
        model = with_tokenizer(model, adapter.files)
    else:
        job.notes.add("warning", f"{where}: has no tokenizer for its new vocabulary.")
    return model.with_facts(vocab_size=new.shape[0])


def with_new_head(model: Model, name: str, tensor: Tensor, adapter: Adapter) -> Model:
    ending = _CLASS_ENDINGS.get(str(adapter.description.get("task_type")))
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
