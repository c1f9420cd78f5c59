"""The facts of a language model, whether or not its family is known."""

from refold.model.config import Config
from refold.model.layer_names import text_config
from refold.model.model import Model


def text_facts(model: Model) -> Config:
    return model.facts if model.family else text_config(model.config)


def vocabulary_size(model: Model) -> int | None:
    size = text_facts(model).get("vocab_size")
    return size if type(size) is int else None
