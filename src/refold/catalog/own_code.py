"""Telling a checkpoint's own class from the stock one, whose `model_type` it kept."""

import re

from refold.catalog import class_named_in, multimodal_of
from refold.catalog.wrappers import language_config
from refold.model.model import Model
from refold.spellings.heads import variants


def find_own_class(model: Model) -> str | None:
    """Return a class of the checkpoint's own code that is not named as a stock one of its family.

    Many releases ship a copy of the stock class under its name, and that is taken as the same.
    """
    config = model.origin.config or {}
    auto_map = config.get("auto_map")
    if not isinstance(auto_map, dict) or not any(key.startswith("AutoModel") for key in auto_map):
        return None
    family = model.known_family.plain or model.known_family
    if language_config(config).get("model_type") not in (None, model.config.get("model_type")):
        return None  # the user has said what it computes, with `--set model_type`
    wrapper = multimodal_of(config)
    stock = [family.architecture, *family.other_classes, wrapper.architecture if wrapper else ""]
    stock += [each.architecture for each in variants(family).values()]
    stock += [family.architecture.replace("ForCausalLM", "ForConditionalGeneration")]
    named = (class_named_in(config), auto_map.get("AutoModelForCausalLM"))
    classes = (str(name).rpartition(".")[2] for name in named if name)
    return next((name for name in classes if _plain(name) not in map(_plain, stock)), None)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
