"""A tensor's name taken apart, so that a report can fold its layers and experts."""

import re
from typing import NamedTuple

_LAYER = re.compile(r"(?:(.*?)\.)??(\d{1,6})\.(.*)")
_EXPERT = re.compile(r"(?:.*\.)?experts\.(\d{1,6})\.(.*)")
_DECODER_STEMS = (
    *("", "model.layers", "layers", "blk", "block", "transformer.h", "h"),
    *("model.language_model.layers", "language_model.model.layers"),
)


class Place(NamedTuple):
    """A name taken apart."""

    part: str
    layer: int | None = None
    expert: int | None = None


def place_of(name: str) -> Place:
    """Return the part, the layer and the expert that a name has."""
    match = _LAYER.fullmatch(name)
    if match is None:
        return Place(name)
    stem, layer, part = match[1] or "", int(match[2]), match[3].replace(".weight", "")
    stem = "" if stem in _DECODER_STEMS else f"{stem}.*."
    if expert := _EXPERT.fullmatch(part):
        return Place(f"{stem}experts.{expert[2]}", layer, int(expert[1]))
    return Place(stem + part.removeprefix("self_attn.").removeprefix("mlp."), layer)
