"""`--layers`, by stored names and keys: fewer layers, renumbered, and a config to match."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from refold.basics.errors import RefoldError
from refold.catalog.strangers import layer_keys_of
from refold.containers.gguf.file import Gguf
from refold.containers.gguf.keys import ARCHITECTURE, all_typed, as_json, from_json
from refold.containers.gguf.values import Metadata, Value, scalar
from refold.layouts.gguf.hyperparameters import KEPT as KEPT_FACTS
from refold.model.config import Config
from refold.model.layer_keys import LayerKey
from refold.model.layer_names import (
    LAYER_COUNTS,
    MTP_COUNTS,
    MTP_NAME,
    TEXT_SECTIONS,
    decoder_stacks,
    stacks_of,
    stated_layers,
    text_config,
)
from refold.model.options import Layers
from refold.spellings.gguf.architectures import own_keys
from refold.spellings.gguf.keys import LAYER_KEYS
from refold.tensors.tensor import Tensor, Tensors

# Any other list or pattern that has an item for each layer is cut.
_NOT_BY_LAYER = re.compile(
    r"token|architectures|rope_?section|rope\.|factor|_size$|ratios$|multipliers$|step_limit$"
)
_SCHEMES = ("quantization_config", "quantization")  # they name modules
_MODULE = re.compile(r"((?:\w+\.)*?layers\.)(\d{1,6})(\..*)?")


def require_layers(kept: Layers, count: int | None) -> int:
    if count is None:
        raise RefoldError("--layers: the config states no number of layers. Give it with --base.")
    if kept[-1] >= count:
        raise RefoldError(f"--layers: there is no layer {kept[-1]}. The model has 0-{count - 1}.")
    return count


def numbered_layers(tensors: Mapping[str, Tensor]) -> int | None:
    """Return how many layers the decoder has, going by the stored names."""
    stacks = decoder_stacks(stacks_of(tensors))
    return max((max(stack.layers) + 1 for stack in stacks), default=None)


def cut_tensors(tensors: Mapping[str, Tensor], kept: Layers) -> Tensors:
    """Return the tensors with the decoder's layers cut, and without MTP layers."""
    return renumber_layers(tensors, _decoder_prefix(tensors), kept)


def only_layers(tensors: Mapping[str, Tensor], kept: Layers) -> Tensors:
    """Return the tensors of these layers and of no layer, under their own names."""
    [stack] = (each for each in stacks_of(tensors) if each.prefix == _decoder_prefix(tensors))
    require_layers(kept, max(stack.layers) + 1)
    others = tuple(f"{stack.prefix}{layer}." for layer in stack.layers if layer not in kept)
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(others)}


def _decoder_prefix(tensors: Mapping[str, Tensor]) -> str:
    prefixes = [stack.prefix for stack in decoder_stacks(stacks_of(tensors))]
    if len(prefixes) != 1:
        what = "has both an encoder and a decoder" if prefixes else "has no numbered layers"
        raise RefoldError(f"--layers: this model {what}, so it cannot be cut.")
    return prefixes[0]


def renumber_layers(tensors: Mapping[str, Tensor], prefix: str, kept: Layers) -> Tensors:
    numbered = re.compile(re.escape(prefix) + r"(\d+)\.")
    places, result = {old: new for new, old in enumerate(kept)}, {}
    for name, tensor in tensors.items():
        if not (match := numbered.match(name)):
            if not MTP_NAME.search(name):
                result[name] = tensor
        elif int(match[1]) in places:
            result[f"{prefix}{places[int(match[1])]}.{name[match.end() :]}"] = tensor
    return result


def cut_config(config: Config, kept: Layers, count: int | None) -> Config:
    """Return the config of the model that has only these layers. Other towers keep theirs.

    `count` is the number of layers, for a config that states it only by the length of a list.
    """
    count = require_layers(kept, stated_layers(text_config(config)) or count)
    changes = {}
    for key in TEXT_SECTIONS:
        if isinstance(config.get(key), dict):
            changes[key] = config[key] | changed_keys(config[key], count, kept)
    wraps = bool(changes) and not stated_layers(config)  # then its own lists are of other things
    own = {key: v for key, v in config.items() if not (wraps and isinstance(v, list))}
    return config | changed_keys(own, count, kept) | changes


def changed_keys(
    config: Config, count: int, kept: Layers, rules: Mapping[str, LayerKey] | None = None
) -> Config:
    """Return the keys of one section of a config that the cut changes."""
    rules = layer_keys_of(config) if rules is None else rules
    cut = {key: _cut_value(key, config, count, kept, rules) for key in config}
    return {key: value for key, value in cut.items() if value != config[key]}


def _cut_value(
    key: str, config: Config, count: int, kept: Layers, rules: Mapping[str, LayerKey]
) -> Any:
    value = config[key]
    if key in _SCHEMES:
        return _cut_modules(value, kept)
    if type(value) is int and key in (*LAYER_COUNTS, *MTP_COUNTS):
        return len(kept) if key in LAYER_COUNTS else 0
    if key in rules and kept != tuple(range(count)):
        ruled = rules[key](key, config, kept)
        if ruled is not value:  # a rule returns what it does not apply to, such as a list
            return ruled
    inner = {name.removeprefix(f"{key}."): r for name, r in rules.items() if f"{key}." in name}
    if inner and isinstance(value, dict):
        return value | changed_keys(value, count, kept, inner)
    if isinstance(value, str) and key.endswith("_pattern") and len(value) == count:
        return "".join(value[layer] for layer in kept)
    if isinstance(value, list) and len(value) == count and not _NOT_BY_LAYER.search(key):
        return [value[layer] for layer in kept]
    return value


def _cut_modules(value: Any, kept: Layers) -> Any:
    """Renumber the names of modules, wherever in a quantization's settings they stand."""

    def move(name: object) -> object:
        match = _MODULE.fullmatch(name) if isinstance(name, str) else None
        if not match or "vis" in match[1]:
            return name
        old = int(match[2])
        return f"{match[1]}{kept.index(old)}{match[3] or ''}" if old in kept else None

    if isinstance(value, list):
        return [move(item) for item in value if item is None or move(item) is not None]
    if isinstance(value, dict):
        return {new: _cut_modules(v, kept) for key, v in value.items() if (new := move(key))}
    return value


def gguf_layers(metadata: Metadata) -> int | None:
    """Return how many layers a GGUF has, without the MTP layers that it counts too."""
    name = scalar(metadata, ARCHITECTURE)
    blocks, mtp_count = (
        scalar(metadata, f"{name}.{key}", 0) for key in ("block_count", "nextn_predict_layers")
    )
    return blocks - mtp_count if type(blocks) is type(mtp_count) is int and blocks else None


def gguf_rules() -> dict[str, LayerKey]:
    return layer_keys_of({}) | dict(LAYER_KEYS)


def cut_gguf(gguf: Gguf, kept: Layers) -> Gguf:
    count = require_layers(kept, gguf_layers(gguf.metadata))
    prefix = f"{scalar(gguf.metadata, ARCHITECTURE)}."
    blocks = scalar(gguf.metadata, prefix + "block_count")
    stored = ((key, gguf.metadata[prefix + key].plain) for key in own_keys(gguf.metadata))
    own = {  # a list has items for the MTP layers too
        key: value[:count] if isinstance(value, list) and len(value) == blocks else value
        for key, value in stored
    }
    metadata = dict(gguf.metadata)
    for key, plain in changed_keys(own, count, kept, gguf_rules()).items():
        old = metadata[prefix + key]
        new = Value.array(old.items[0], plain) if old.items else Value.of(old.kind, plain)
        metadata[prefix + key] = new
    for key in [key for key in metadata if key.startswith("xielu.") and metadata[key].items]:
        metadata |= all_typed({key: [x for n, x in enumerate(metadata[key].plain) if n in kept]})
    if facts := from_json(metadata, KEPT_FACTS):
        metadata |= all_typed({KEPT_FACTS: as_json(facts | changed_keys(facts, count, kept))})
    return replace(gguf, metadata=metadata, tensors=renumber_layers(gguf.tensors, "blk.", kept))
