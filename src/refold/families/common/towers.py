"""The other towers of a multimodal model, each a small model of a family of its own.

They travel by name among the language model's extras. Only a layout that renames them takes them
apart into roles.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from refold.containers.documents import Document, read_json
from refold.errors import RefoldError, listed
from refold.families import mentioning
from refold.lazy.tensor import Tensors
from refold.mapping.assembly import DERIVED_BUFFERS, assemble, disassemble
from refold.mapping.config_map import ConfigKey, ConfigMap, Facts, computed, real, whole
from refold.mapping.slots import slots
from refold.mapping.table import Table, shaped
from refold.model.config import TIED, updated, with_version_4_keys
from refold.model.family import Family
from refold.model.model import Model, Prefixes, Wrapper
from refold.storage.blob import Blob

PREPROCESSOR = "preprocessor_config.json"
_PROCESSOR = "processor_config.json"
TEXT, IMAGES = "text_config", "image_processor"  # where the keys of a tower find these two configs


@dataclass(frozen=True, eq=False)
class InWrapper:
    """A tower's spelling in `hf`."""

    name: str  # the multimodal model's `model_type`
    architecture: str
    prefixes: Prefixes  # of the language model, as released
    rows: Table  # as released
    texts: tuple[str, ...] = ()  # the families that it wraps, if not any
    section: str = "vision_config"  # the tower's own config
    keys: ConfigMap = field(default_factory=ConfigMap)  # its facts that lie outside that section
    unused: tuple[str, ...] = ()  # starts of the plain names of tensors that change no logit


@dataclass(frozen=True, eq=False)
class InMmproj:
    """A tower's spelling in llama.cpp's second file. Its keys come after `clip.`."""

    projector: str
    rows: Table
    keys: Mapping[str, ConfigKey]
    implied: Facts = field(default_factory=dict)
    older: tuple[Table, ...] = ()
    modality: str = "vision"


def _reals(fact: str) -> ConfigKey:
    return ConfigKey(fact, list, encode=lambda facts: list(map(float, facts[fact])))


PATCH = shaped("patch", "hidden | color | row | col")
VISION_ROWS: Table = {
    "v.patch_embd": PATCH,
    "v.position_embd": "positions",
    "v.blk.{layer}.ln1": "attn_norm",
    "v.blk.{layer}.attn_q": "q",
    "v.blk.{layer}.attn_k": "k",
    "v.blk.{layer}.attn_v": "v",
    "v.blk.{layer}.attn_out": "o",
    "v.blk.{layer}.ln2": "mlp_norm",
    "v.blk.{layer}.ffn_gate": "gate",
    "v.blk.{layer}.ffn_up": "up",
    "v.blk.{layer}.ffn_down": "down",
    "v.post_ln": "final_norm",
}
VISION_KEYS: Mapping[str, ConfigKey] = {
    "has_vision_encoder": computed(True, bool),
    "vision.projection_dim": whole("text_hidden_size", required=True),
    "vision.image_size": whole("image_size", required=True),
    "vision.patch_size": whole("patch_size", required=True),
    "vision.embedding_length": whole("hidden_size", required=True),
    "vision.feed_forward_length": whole("intermediate_size", required=True),
    "vision.block_count": whole("num_hidden_layers", required=True),
    "vision.attention.head_count": whole("num_attention_heads", required=True),
    "vision.attention.layer_norm_epsilon": real("layer_norm_eps"),
    "vision.image_mean": _reals("image_mean"),
    "vision.image_std": _reals("image_std"),
}
WRAPPER_KEYS = {
    f"{TEXT}.hidden_size": "text_hidden_size",
    f"{IMAGES}.image_mean": "image_mean",
    f"{IMAGES}.image_std": "image_std",
}


def plain_tower_name(name: str) -> str:
    """Return a name without the parts in which the versions of transformers differ."""
    return re.sub(r"(?<=^vision_tower\.)vision_model\.", "", name.removeprefix("model."))


def in_wrapper(family: Family) -> InWrapper:
    spelling = family.spelling(InWrapper)
    assert spelling, family.name
    return spelling


def tower_families(wrapper: Wrapper) -> list[Family]:
    kind = wrapper.config.get("model_type")
    found = (
        family for family in mentioning(str(kind), "TOWERS") if in_wrapper(family).name == kind
    )
    return [
        family for family in found if wrapper.config.get(in_wrapper(family).section, {}) is not None
    ]


def image_settings(files: Mapping[str, Blob]) -> Document:
    """transformers 5 moved them into the processor's own config."""
    if PREPROCESSOR in files:
        return read_json(files[PREPROCESSOR])
    inner = read_json(files[_PROCESSOR]).get(IMAGES) if _PROCESSOR in files else None
    return inner if isinstance(inner, dict) else {}


def unused_tensors(model: Model) -> list[str]:
    families = tower_families(model.wrapper) if model.wrapper else []
    starts = tuple(start for family in families for start in in_wrapper(family).unused)
    plain = {name: plain_tower_name(name) for name in model.towers}
    return [n for n in plain if plain[n].startswith(starts) or n.endswith(DERIVED_BUFFERS)]


def towers_of(model: Model) -> list[Model]:
    """Take a multimodal model's other towers apart into roles. Each of their tensors needs one."""
    assert model.wrapper
    outer = model.wrapper.config
    whole_config = outer | {TEXT: model.facts, IMAGES: image_settings(model.files)}
    left = {plain_tower_name(name): tensor for name, tensor in model.towers.items()}
    towers = []
    for family in tower_families(model.wrapper):
        spelling = in_wrapper(family)
        own = outer.get(spelling.section)
        stated = spelling.keys.read(whole_config, "The multimodal model's config")
        tower = Model(family, with_version_4_keys(own if isinstance(own, dict) else {}) | stated)
        found = slots(spelling.rows, tower.possible_keys(), tower.geometry, tower.layers)
        names = {slot.name: plain_tower_name(slot.name) for slot in found}
        stored = {name: left.pop(plain) for name, plain in names.items() if plain in left}
        towers.append(assemble(tower, spelling.rows, [stored]))
    if left:
        raise RefoldError(
            f"refold does not know these parts of a {outer.get('model_type')!s:.60} model: "
            f"{listed(left, 3)}. Give --text-only to convert the language model alone."
        )
    return towers


def with_towers(model: Model, towers: Sequence[Model], outer: Document) -> Model:
    """Put a language model inside its wrapper. `outer` has the keys that towers do not state."""
    tensors: Tensors = {}
    config = dict(outer)
    for tower in towers:
        family = tower.known_family
        spelling = in_wrapper(family)
        [entries] = disassemble(tower, spelling.rows, "hf")
        tensors |= {entry.name: entry.tensor for entry in entries}
        elsewhere = {row.fact for row in spelling.keys.rows.values()}
        own = {k: v for k, v in tower.config_as_saved().items() if k not in elsewhere}
        inside = {f"{spelling.section}.{key}": value for key, value in own.items()}
        config = updated(config, {**inside, **spelling.keys.constants})
        config = updated(config, spelling.keys.values(tower.facts))
        config |= {"architectures": [spelling.architecture], "model_type": spelling.name}
    if config.pop(TEXT)["hidden_size"] != model.facts["hidden_size"]:
        raise RefoldError("The towers were made for a language model of another width.")
    images, files = config.pop(IMAGES, {}), model.files
    if images and not image_settings(files):
        files = files | {PREPROCESSOR: Blob.holding(json.dumps(images, indent=2).encode())}
    config.pop(TIED, None)
    wrapper = Wrapper(config, TEXT, spelling.prefixes)
    return replace(model, wrapper=wrapper, extras=model.extras | tensors, files=files)
