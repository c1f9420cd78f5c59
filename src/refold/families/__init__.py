"""The architectures that refold knows. Each module here lists its own in `FAMILIES`.

One that has a vision or audio tower lists it in `TOWERS`. No module is listed anywhere else.
"""

import importlib
import importlib.resources
import re
from collections import Counter
from functools import cache

from refold.families.common.heads import variant_of_class
from refold.model.config import Config
from refold.model.family import Family


@cache
def _sources() -> dict[str, str]:
    files = sorted(importlib.resources.files(__name__).iterdir(), key=lambda file: file.name)
    modules = (file for file in files if re.fullmatch(r"[a-z]\w*\.py", file.name))
    return {file.name.removesuffix(".py"): file.read_text("utf-8") for file in modules}


def mentioning(word: object = None, listing: str = "FAMILIES") -> list[Family]:
    """Return the families of the modules that hold `word` in quotes, or of all modules.

    Searching the text takes a hundredth of the time of importing it.
    """
    found = (name for name, text in _sources().items() if word is None or f'"{word}"' in text)
    modules = (importlib.import_module(f"{__name__}.{name}") for name in found)
    return [family for module in modules for family in getattr(module, listing, ())]


def all_families() -> dict[str, Family]:
    return {family.name: family for family in mentioning()}


def all_roles() -> list[str]:
    """Return every role that any family has, those that most families have first."""
    counts = Counter(role for family in mentioning() for role in family.roles)
    return [role for role, _ in counts.most_common()]


def family_named(name: object) -> Family | None:
    return next((f for f in mentioning(str(name)) if name in (f.name, *f.other_names)), None)


def family_of(config: Config) -> Family | None:
    """Find a config's family by its `model_type`, since others reuse its names with other maths."""
    family, classes = family_named(config.get("model_type")), config.get("architectures")
    stated = str(classes[0]) if isinstance(classes, list) and classes else None
    if family and stated and family.name.endswith("_text"):  # saved without its wrapper's config
        stated = stated.replace("ForConditionalGeneration", "ForCausalLM")
    if family and stated:
        family = variant_of_class(family, stated)
    if family and any(config.get(key) for key in family.foreign):
        return None
    kinds = config.get("layer_types")
    mixed = isinstance(kinds, list) and any(kind != kinds[0] for kind in kinds)
    if mixed and family and "layer_types" not in family.defaults:
        return None  # transformers loads such a "mistral" with another class
    return family
