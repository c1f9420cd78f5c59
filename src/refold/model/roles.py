"""Every weight that a model can have, described once."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from refold.lazy.tensor import Shape

# Output axes | input axes, outermost first. `group` counts key/value heads and `head` the query
# heads of one group. `half` and `freq` are the rotary factors of `dim`, the size of a head.
ROLES = {
    "embed": "vocab | hidden",
    "attn_norm": "hidden",
    "q": "group head half freq | hidden",
    "k": "group half freq | hidden",
    "v": "group dim | hidden",
    "q_norm": "half freq",
    "k_norm": "half freq",
    "sinks": "group head",
    "o": "hidden | group head dim",
    "attn_out_norm": "hidden",
    "mlp_norm": "hidden",
    "gate": "ff | hidden",
    "up": "ff | hidden",
    "down": "hidden | ff",
    "router": "expert | hidden",
    "expert_gate": "expert_ff | hidden",
    "expert_up": "expert_ff | hidden",
    "expert_down": "hidden | expert_ff",
    "mlp_out_norm": "hidden",
    "final_norm": "hidden",
    "head": "vocab | hidden",
}
GLOBAL_ROLES = frozenset({"embed", "final_norm", "head"})
EXPERT_ROLES = frozenset({"expert_gate", "expert_up", "expert_down"})
SPARSE_ROLES = EXPERT_ROLES | {"router"}
DENSE_ROLES = frozenset({"gate", "up", "down"})
NORM_ROLES = frozenset(role for role in ROLES if role.endswith("_norm"))

WEIGHT, BIAS = "weight", "bias"


class Key(NamedTuple):
    """One tensor of the model. Each expert has its own."""

    role: str
    layer: int | None = None
    expert: int | None = None
    part: str = WEIGHT

    def __str__(self) -> str:
        layer = "" if self.layer is None else f" of layer {self.layer}"
        expert = "" if self.expert is None else f", expert {self.expert}"
        return f"the {self.role} {self.part}{layer}{expert}"


EMBED, HEAD = Key("embed"), Key("head")

Side = tuple[tuple[str, int], ...]  # (axis, size), outermost first


def length(side: Side) -> int:
    return math.prod(size for _, size in side)


@dataclass(frozen=True)
class Axes:
    """A role's axes with their sizes. A vector has no inputs."""

    outputs: Side
    inputs: Side

    @staticmethod
    def parse(pattern: str, sizes: Mapping[str, int]) -> Axes:
        outputs, _, inputs = pattern.partition("|")
        return Axes(*(tuple((a, sizes[a]) for a in side.split()) for side in (outputs, inputs)))

    def shape(self, part: str = WEIGHT) -> Shape:
        """A bias follows the output axes."""
        if self.inputs and part == WEIGHT:
            return (length(self.outputs), length(self.inputs))
        return (length(self.outputs),)

    def resized(self, sizes: Mapping[str, int]) -> Axes:
        sides = (self.outputs, self.inputs)
        return Axes(*(tuple((a, sizes.get(a, n)) for a, n in side) for side in sides))


Geometry = Mapping[str, Axes]  # by role
