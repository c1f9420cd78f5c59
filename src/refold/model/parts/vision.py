"""The parts of a vision or audio tower that a language model lacks."""

from collections.abc import Mapping
from dataclasses import replace

from refold.model.config import Config
from refold.model.part import Part, Parts, Size, every, roles
from refold.model.parts.attention import attention
from refold.model.parts.positions import INTERLEAVED_PAIRS, ROTARY
from refold.model.traits import Trait

_PATCH = "hidden | color row col"
_PATCH_AXES = {
    "hidden": "hidden_size",
    "color": "num_channels",
    "row": "patch_size",
    "col": "patch_size",
}
PATCHES = Part(roles(Trait.FLOAT32, patch=_PATCH), _PATCH_AXES)
# One kernel for each of two frames of a video. An image stands for both.
FRAME_PATCHES = Part(roles(Trait.FLOAT32, patch=_PATCH, next_patch=_PATCH), _PATCH_AXES)
CLASS_TOKEN = Part(roles(class_token="hidden"), {"hidden": "hidden_size"})


def attention_with_axes(head: str, sizes: Mapping[str, Size], positions: Parts = ()) -> Parts:
    """Attention in which a head of queries or keys has these axes, for a layout to reorder."""
    usual, *rest = every(attention(positions=positions))
    own = roles(q=f"group* head* {head} | hidden", k=f"group* {head} | hidden")
    return replace(usual, roles={**usual.roles, **own}, axes={**usual.axes, **sizes}), *rest


_SPANS = {  # only the first span of a head rotates
    "span": lambda facts: round(1 / facts["partial_rotary_factor"]),
    "freq": lambda facts: int(facts["head_dim"] * facts["partial_rotary_factor"]) // 2,
}
ATTENTION_IN_SPANS = attention_with_axes("span freq half", _SPANS, ROTARY), INTERLEAVED_PAIRS


def patch_count(facts: Config) -> int:
    return int(facts["image_size"] // facts["patch_size"]) ** 2


def patch_positions(count: Size = patch_count) -> Part:
    return Part(
        roles(Trait.LOOKUP | Trait.FLOAT32, positions="position | hidden"),
        {"position": count, "hidden": "hidden_size"},
    )


def merged(side: str) -> Size:
    """Return the size of a square of neighbouring patches, whose side is this fact."""
    return lambda facts: facts["hidden_size"] * facts[side] ** 2


def linear(role: str, inputs: Size, outputs: Size, traits: Trait = Trait.NONE) -> Part:
    return Part(roles(traits, **{role: "outputs | inputs"}), {"outputs": outputs, "inputs": inputs})


def norm_over(role: str, size: Size) -> Part:
    return Part(roles(Trait.NORM, **{role: "channel"}), {"channel": size})


def projector(inputs: Size, inner: Size, outputs: Size, role: str = "project") -> tuple[Part, Part]:
    """Return an MLP of the roles `project_up` and `project`."""
    return linear(f"{role}_up", inputs, inner), linear(role, inner, outputs)
