"""A multimodal model as mlx-vlm has it: which ones it runs, and the config around their text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from refold.basics.errors import RefoldError
from refold.catalog import multimodal_of
from refold.catalog.towers import TEXT_ONLY, wrapper_for
from refold.catalog.wrappers import without_language
from refold.containers.documents import Document
from refold.layouts.common.reconcile import Engine, reconcile
from refold.layouts.mlx.names import MLX, MLX_VLM
from refold.model.config import with_changes
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigMap
from refold.model.model import Model
from refold.model.multimodal import Multimodal
from refold.tensors.notes import Notes
from refold.tokenizers.added_ids import find_ids


def find_vlm_family(family: Family, outer: Document) -> Family | None:
    """Return a language model's family, spelled as mlx-vlm has it in the wrapper of this config."""
    kind = multimodal_of(outer)
    return _inside(family, kind) if kind and family.name in kind.mlx and not family.plain else None


@cache
def _inside(family: Family, kind: Multimodal) -> Family:
    return replace(family, mlx=kind.mlx[family.name])


def require_vlm_family(model: Model) -> Family:
    assert model.wrapper
    outer, family = model.wrapper.config, model.known_family
    if found := find_vlm_family(family, outer):
        return found
    raise RefoldError(
        f"The {MLX} layout cannot hold the other towers of a {outer.get('model_type')!s:.60} model "
        f"around a {family.name}. {TEXT_ONLY}"
    )


def reconcile_tower(tower: Model, notes: Notes) -> None:
    """Refuse a tower that mlx-vlm would run as another."""
    family, refused = tower.known_family, notes.names("refused")
    engine = Engine(f"{MLX_VLM}'s {family.name} tower", MLX, family.spelling(MLX).assumes)
    reconcile(tower, engine, lambda each: each, notes)
    for name in notes.names("refused")[len(refused) :]:
        notes.refuse(name, TEXT_ONLY)


def outer_config(model: Model, towers: Sequence[Model]) -> Document:
    """Return the wrapper's config without its language model's.

    mlx-vlm has other defaults than transformers, so every fact of a tower is stated.
    """
    stated = without_language(model)
    kind = multimodal_of(stated)
    assert kind
    complete = [t.with_facts(**{k: t.facts[k] for k in t.known_family.defaults}) for t in towers]
    unstated = [token for key, token in kind.tokens.items() if key not in stated]
    usual, _ = wrapper_for(complete, kind, {}, find_ids(model.files, unstated) if unstated else {})
    config = usual | stated | dict.fromkeys(t.section for t in kind.towers)
    for tower in towers:
        family = tower.known_family
        config[family.section] = usual[family.section] | stated[family.section]
        config = with_changes(config, ConfigMap(family.spelling(MLX).keys).values(tower.facts))
    return config
