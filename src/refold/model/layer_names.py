"""The layers of any architecture, found by their numbers in stored names."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from refold.basics import limits
from refold.model.config import Config
from refold.tensors.tensor import Tensor

LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "block_count")
MTP_COUNTS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "num_mtp_modules",
    "nextn_predict_layers",
)
MTP_NAME = re.compile(r"mtp|nextn", re.IGNORECASE)
TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_LAYER = re.compile(r"((?:.*?\.)??(?:layers?|h|blocks?|blk)\.)(\d{1,5})\.(.+)")
_OTHER_TOWER = re.compile(
    r"vision|visual|vit|image|audio|speech|talker|projector|resampler|former(?<!transformer)"
    r"|mtp|nextn|^[va]\."
)
_SIDE_COUNTS = {  # of a model with an encoder and a decoder
    "decoder": ("num_decoder_layers", "decoder_layers"),
    "encoder": ("num_encoder_layers", "encoder_layers"),
}


@dataclass
class Stack:
    """Numbered layers under one prefix, such as `model.layers.`."""

    prefix: str
    layers: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # by the rest of the name

    @property
    def size(self) -> int:
        return sum(t.size for members in self.layers.values() for t in members.values())


def stacks_of(tensors: Mapping[str, Tensor]) -> list[Stack]:
    stacks: dict[str, Stack] = {}
    for name, tensor in tensors.items():
        if match := _LAYER.fullmatch(name):
            stack = stacks.setdefault(match[1], Stack(match[1]))
            stack.layers.setdefault(int(match[2]), {})[match[3]] = tensor
    return list(stacks.values())


def decoder_stacks(stacks: Iterable[Stack]) -> list[Stack]:
    """Return the language model's stack: the largest of no other tower, or T5's kind of pair."""
    text = [stack for stack in stacks if not _OTHER_TOWER.search(stack.prefix)]
    sides = [[stack for stack in text if side in stack.prefix] for side in _SIDE_COUNTS]
    groups = sides if all(sides) else [text]
    return [max(group, key=lambda stack: stack.size) for group in groups if group]


def text_config(config: Config) -> Config:
    """Return the config with its language model's section, if it has one, at the top."""
    inner = (config[key] for key in TEXT_SECTIONS if isinstance(config.get(key), dict))
    return config | next(inner, {})


def tower_sections(config: Config) -> list[str]:
    """Return the keys under which a config declares a vision or an audio tower."""
    return [key for key in ("vision_config", "audio_config") if isinstance(config.get(key), dict)]


def stated_count(config: Config, keys: Iterable[str]) -> int | None:
    """Return the first of these keys that holds a plausible count."""
    values = (config.get(key) for key in keys)
    return next((n for n in values if type(n) is int and 0 < n <= limits.LAYERS), None)


def stated_layers(config: Config, stack: Stack | None = None) -> int | None:
    own = (keys for side, keys in _SIDE_COUNTS.items() if stack and side in stack.prefix)
    return stated_count(config, (*next(own, ()), *LAYER_COUNTS))
