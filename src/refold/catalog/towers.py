"""The other towers of a multimodal model, between transformers' names and their roles.

They travel by name among the language model's extras. Only a layout that renames them takes them
apart.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from refold.basics.errors import RefoldError, listed
from refold.catalog import multimodal_of
from refold.containers.documents import Document, read_json
from refold.model.config import with_changes, with_version_4_keys
from refold.model.family import Family
from refold.model.mapping.assembly import DERIVED_BUFFERS, assemble, disassemble
from refold.model.mapping.config_map import ConfigMap
from refold.model.mapping.slots import slots
from refold.model.model import Model, Wrapper
from refold.model.multimodal import PROCESSOR, TEXT, WHOLE_PROCESSOR, WIDTH, Multimodal
from refold.model.rows import only
from refold.model.spelling import Spelling
from refold.storage.blob import Blob
from refold.tensors.codec import I64
from refold.tensors.leaves import Zeros
from refold.tensors.tensor import Tensors

PREPROCESSOR = "preprocessor_config.json"
_WHOLE = "processor_config.json"
PROCESSOR_FILES = (PREPROCESSOR, _WHOLE, "video_preprocessor_config.json")
_LEVELS = re.compile(r"^model\.|(?<=vision_tower\.)(vision_model\.|encoder\.(?=patch_))")
TEXT_ONLY = "Give --text-only to convert the language model alone."


def plain_tower_name(name: str) -> str:
    """Return a name without the parts in which the versions of transformers differ."""
    return _LEVELS.sub("", name)


def processor_settings(files: Mapping[str, Blob]) -> Document:
    """Return how inputs are prepared. transformers 5 keeps that in the whole processor's file."""
    whole = read_json(files[_WHOLE]) if _WHOLE in files else {}
    if isinstance(inner := whole.get("image_processor"), dict):
        return inner
    return read_json(files[PREPROCESSOR]) if PREPROCESSOR in files else {}


def described_towers(outer: Document, model: Model) -> list[Model]:
    """Return the towers that a wrapper's config puts beside a language model, without tensors."""
    kind = multimodal_of(outer)
    families = kind.towers_in(outer) if kind else []
    if not families:
        return []
    whole = outer | {TEXT: model.facts, PROCESSOR: processor_settings(model.files)}
    return [_describe_tower(family, whole) for family in families]


def _config_map(tower: Family) -> ConfigMap:
    return ConfigMap({f"{TEXT}.hidden_size": WIDTH, **tower.spelling("hf").keys})


def _describe_tower(family: Family, whole: Document) -> Model:
    config = _config_map(family)
    stated = config.read(whole, "The multimodal model's config", family.defaults)
    settings = (row.fact for key, row in config.rows.items() if key.startswith(PROCESSOR))
    guessed = frozenset(fact for fact in settings if fact and fact not in stated)
    return Model(family, with_version_4_keys(whole[family.section]) | stated, guessed)


def without_unused(model: Model) -> Model:
    """Return a multimodal model without the tensors of its towers that nothing runs."""
    assert model.wrapper
    outer = model.wrapper.config
    kind = multimodal_of(outer)
    spellings = [tower.spelling("hf") for tower in kind.towers_in(outer)] if kind else []
    starts = tuple(start for spelling in spellings for start in spelling.unused)
    unused = {
        name
        for name in model.towers
        if plain_tower_name(name).startswith(starts) or name.endswith(DERIVED_BUFFERS)
    }
    for spelling in spellings:
        outer = with_changes(outer, _keys_without_unused(spelling))
    extras = {name: tensor for name, tensor in model.extras.items() if name not in unused}
    return replace(model, extras=extras, wrapper=replace(model.wrapper, config=outer))


def find_not_run(model: Model) -> dict[str, set[str]]:
    """Return the tensors of each part that llama.cpp does not run, by its key in the config."""
    kind = multimodal_of(model.wrapper.config) if model.wrapper else None
    return {
        section: {name for name in model.towers if plain_tower_name(name).startswith(starts)}
        for section, starts in (kind.not_run.items() if kind else ())
    }


def towers_of(model: Model) -> list[Model]:
    """Take a multimodal model's other towers apart into roles. Each of their tensors needs one."""
    assert model.wrapper
    outer = model.wrapper.config
    left = {plain_tower_name(name): name for name in model.towers}
    towers = []
    for tower in described_towers(outer, model):
        rows = tower.known_family.spelling("hf").rows
        found = slots(rows, tower.possible_keys(), tower.geometry, tower.layers)
        names = {slot.name: plain_tower_name(slot.name) for slot in found}
        stored = {name: model.extras[left.pop(p)] for name, p in names.items() if p in left}
        towers.append((tower, rows, stored))
    if left:
        raise RefoldError(
            f"refold cannot convert these parts of a {outer.get('model_type')!s:.60} model: "
            f"{listed(left.values(), 3)}. {TEXT_ONLY}"
        )
    return [assemble(tower, rows, [stored]) for tower, rows, stored in towers]


def _keys_without_unused(spelling: Spelling) -> Document:
    return {key: value for keys in spelling.unused.values() for key, value in keys.items()}


def with_towers(model: Model, towers: Sequence[Model], kind: Multimodal, outer: Document) -> Model:
    """Put a language model inside a wrapper whose config is `outer`."""
    tensors: Tensors = {}
    for tower in towers:
        family = tower.known_family
        [entries] = disassemble(tower, only(family.spelling("hf").rows, family.roles), "hf")
        tensors |= {entry.name: entry.tensor for entry in entries}
        for counter in family.spelling("hf").constants:  # transformers would miss these
            tensors |= {counter.format(layer=n): Zeros((), I64) for n in range(tower.layers)}
    wrapper = Wrapper(outer, kind.text_key, kind.prefixes)
    return replace(model, wrapper=wrapper, extras=model.extras | tensors)


def wrapper_for(
    towers: Sequence[Model], kind: Multimodal, files: Mapping[str, Blob], ids: Mapping[str, int]
) -> tuple[Document, dict[str, Blob]]:
    """Return a wrapper's config, and `files` with a processor's, from the facts of its towers.

    `ids` are those of the wrapper's tokens.
    """
    config: Document = {"architectures": [kind.architecture], "model_type": kind.name}
    for tower in towers:
        family = tower.known_family
        keys = _config_map(family)
        elsewhere = {WIDTH, *(row.fact for row in keys.rows.values())}
        own = {k: v for k, v in tower.config_as_saved().items() if k not in elsewhere}
        config = with_changes(config, {family.section: own | {"model_type": family.name}})
        config = with_changes(
            config, keys.values(tower.facts) | _keys_without_unused(family.spelling("hf"))
        )
    config = with_changes(config, ConfigMap(kind.keys).values({}))
    del config[TEXT]
    config |= {key: ids[token] for key, token in kind.tokens.items() if token in ids}
    own = {PREPROCESSOR: config.pop(PROCESSOR, {}), _WHOLE: config.pop(WHOLE_PROCESSOR, {})}
    others = {name: blob for name, blob in files.items() if name not in PROCESSOR_FILES}
    return config, others | processor_files(own)


def processor_files(settings: Document) -> dict[str, Blob]:
    """Return those of a processor's files that have settings."""
    return {
        name: Blob.holding(json.dumps(settings[name], indent=2, sort_keys=True).encode())
        for name in PROCESSOR_FILES
        if settings.get(name)
    }
