"""The architectures that refold knows. Each module here lists its own in `FAMILIES`."""

import importlib
import pkgutil
from functools import cache

from refold.model.config import Config
from refold.model.family import Family


@cache
def all_families() -> dict[str, Family]:
    modules = (
        importlib.import_module(f"{__name__}.{m.name}")
        for m in pkgutil.iter_modules(__path__)
        if not m.ispkg
    )
    return {family.name: family for module in modules for family in module.FAMILIES}


def family_of(config: Config) -> Family | None:
    """By `model_type` alone: other architectures reuse these names with other maths."""
    family = all_families().get(str(config.get("model_type")))
    classes = config.get("architectures")
    if isinstance(classes, list) and classes and not str(classes[0]).endswith("ForCausalLM"):
        return None  # a classifier or a bare decoder has other tensors
    kinds = config.get("layer_types")
    mixed = isinstance(kinds, list) and any(kind != kinds[0] for kind in kinds)
    if mixed and family and "layer_types" not in family.defaults:
        return None  # transformers loads such a "mistral" with another class
    return family
