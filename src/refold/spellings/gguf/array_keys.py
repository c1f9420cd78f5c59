"""Metadata keys that llama.cpp takes as one number, or as one for each layer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from refold.containers.documents import Document
from refold.model.config import Config, Facts
from refold.model.keys import ConfigKey
from refold.model.part import LAYER, Formula
from refold.model.parts.positions import FULL, SLIDING
from refold.model.parts.recurrent import recurs

KV_HEADS = "attention.head_count_kv"
_LAYERS, _KV_HEADS = "num_hidden_layers", "num_key_value_heads"


def by_layer(size: Formula, decode: Callable[[list[int], Facts], Config]) -> ConfigKey:
    """Return a key that is written as an array. `size` finds the layer among the facts.

    `decode` gets a number for each layer, even from a file that has one number for all.
    """

    def encode(facts: Facts) -> list[int]:
        return [size({**facts, LAYER: layer}) for layer in range(facts[_LAYERS])]

    def decode_each(stored: Any, facts: Facts) -> Config:
        sizes = stored if isinstance(stored, list) else [stored] * facts[_LAYERS]
        if len(sizes) < facts[_LAYERS] or not all(type(n) is int and n >= 0 for n in sizes):
            raise ValueError(f"{stored!r:.30} is not a size for each layer")
        return decode(sizes[: facts[_LAYERS]], facts)

    return ConfigKey(required=True, encode=encode, decode=decode_each)


def attention_layers(stated: Callable[[list[bool], Facts], Config]) -> dict[str, ConfigKey]:
    """Return the key/value heads of a hybrid, which are 0 in each layer that has no attention.

    `stated` gives the facts that say which layers have it.
    """

    def decode(sizes: list[int], facts: Facts) -> Config:
        heads = {_KV_HEADS: max(sizes) or facts["num_attention_heads"]}
        return heads | stated([size > 0 for size in sizes], facts)

    return {KV_HEADS: by_layer(lambda facts: 0 if recurs(facts) else facts[_KV_HEADS], decode)}


def has_one_size(keys: Document) -> bool:
    """Return whether a hybrid's layers of one kind are alike, as transformers needs them."""
    return one_size(keys, KV_HEADS, "feed_forward_length")


def one_size(keys: Document, *names: str) -> bool:
    """Return whether each of these keys has one value in all the layers where it is not 0."""
    arrays = (keys[name] for name in names if isinstance(keys.get(name), list))
    return all(len({size for size in sizes if size}) <= 1 for sizes in arrays)


def _layer_types(sliding: list[bool] | int, facts: Facts) -> Config:
    each = sliding if isinstance(sliding, list) else [sliding] * facts[_LAYERS]
    return {"layer_types": [SLIDING if each[layer] else FULL for layer in range(facts[_LAYERS])]}


SLIDING_LAYERS = ConfigKey(  # a flag for each layer, where other architectures take a period
    "layer_types",
    required=True,
    encode=lambda facts: [kind == SLIDING for kind in facts["layer_types"]],
    decode=_layer_types,
)


def _full_first(pattern: list[bool] | int, facts: Facts) -> Config:
    if isinstance(pattern, int):
        pattern = [not pattern or layer % pattern > 0 for layer in range(facts[_LAYERS])]
    return _layer_types(pattern, facts)


# The same, where a file may give a period instead, whose first layer has full attention.
SLIDING_AFTER_FULL = replace(SLIDING_LAYERS, required=False, default=4, decode=_full_first)


def by_block(
    sizes: Callable[[Facts], Sequence[float]], decode: Callable[[list[int], Facts], Config]
) -> ConfigKey:
    """Return a key like `by_layer`'s, for an array that goes on through the MTP layers."""
    return replace(by_layer(lambda _: 0, decode), encode=sizes)
