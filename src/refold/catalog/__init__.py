"""Finding the families that refold knows, without importing those that a job does not need."""

import importlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from refold.catalog.index import NAMES
from refold.containers.documents import Document
from refold.model.config import Config
from refold.model.family import Family
from refold.model.multimodal import Multimodal
from refold.spellings.heads import variant_of_class


def _each_listed(listing: str, name: object) -> Iterator[Any]:
    modules = (module for module, names in NAMES.items() if name is None or name in names)
    imported = (importlib.import_module(f"refold.families.{module}") for module in modules)
    return (each for module in imported for each in getattr(module, listing, ()))


def families_called(name: object) -> list[Family]:
    """Return the families of each file in which some layout has this name for one."""
    return list(_each_listed("FAMILIES", str(name)))


def wrappers_called(name: object) -> list[Multimodal]:
    """Return the multimodal models of each file that has this `model_type` or projector."""
    return list(_each_listed("WRAPPERS", str(name)))


def all_families() -> dict[str, Family]:
    return {family.name: family for family in _each_listed("FAMILIES", None)}


def all_wrappers() -> list[Multimodal]:
    return list(_each_listed("WRAPPERS", None))


def all_roles() -> list[str]:
    """Return every role that any family has, those that most families have first."""
    counts = Counter(role for family in all_families().values() for role in family.roles)
    return [role for role, _ in counts.most_common()]


def is_role(name: str) -> bool:
    """Return whether any family has this role. It imports them only until one does."""
    return any(name in family.roles for family in _each_listed("FAMILIES", None))


def family_named(name: object) -> Family | None:
    return next((f for f in families_called(name) if name in (f.name, *f.other_names)), None)


def family_of(config: Config) -> Family | None:
    """Find a config's family by its `model_type`, since others reuse its names with other maths."""
    name, stated = config.get("model_type"), class_named_in(config)
    # Releases with code of their own may share a `model_type`, or state none.
    own = (f for f in families_called(name or stated) if f.own_code and f.architecture == stated)
    family = next(own, None) or family_named(name)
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


def class_named_in(config: Config) -> str | None:
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else None


def multimodal_of(config: Document) -> Multimodal | None:
    """Return a config's multimodal model. One that has a choice of towers is listed for each."""
    name = config.get("model_type")
    named = (kind for kind in wrappers_called(name) if kind.name == name)
    return max(named, key=lambda kind: len(kind.towers_in(config)), default=None)
