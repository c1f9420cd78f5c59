"""Roles: the unfused weights of a model, with named axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from refold.model.traits import Trait
from refold.tensors.tensor import Shape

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


EMBED, HEAD = Key("embed"), Key("head")  # the two ends, which a model may tie

Side = tuple[tuple[str, int], ...]  # (axis, size), outermost first


def length(side: Side) -> int:
    return math.prod(size for _, size in side)


@dataclass(frozen=True)
class Axes:
    """A role's axes with their sizes. A vector has no inputs."""

    outputs: Side
    inputs: Side

    def shape(self, part: str = WEIGHT) -> Shape:
        """Return the shape in the model: outputs by inputs. A bias follows the outputs."""
        if self.inputs and part == WEIGHT:
            return (length(self.outputs), length(self.inputs))
        return (length(self.outputs),)

    def resized(self, sizes: Mapping[str, int]) -> Axes:
        sides = (self.outputs, self.inputs)
        return Axes(*(tuple((a, sizes.get(a, n)) for a, n in side) for side in sides))


@dataclass(frozen=True)
class Pattern:
    """A role as its part declares it, before a config gives the sizes."""

    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    cut: tuple[str, ...]  # the axes that tensor-parallel ranks divide, outermost first
    traits: Trait

    @staticmethod
    def parse(text: str, traits: Trait = Trait.NONE) -> Pattern:
        """Parse `outputs | inputs`, each outermost first. A `*` marks an axis that ranks cut."""
        outputs, _, inputs = (tuple(side.split()) for side in text.replace("*", "").partition("|"))
        cut = tuple(axis[:-1] for axis in text.split() if axis.endswith("*"))
        return Pattern(outputs, inputs, cut, traits if inputs else traits | Trait.FLOAT32)

    def sized(self, sizes: Mapping[str, int]) -> Axes:
        sides = (self.outputs, self.inputs)
        return Axes(*(tuple((axis, sizes[axis]) for axis in side) for side in sides))


@dataclass(frozen=True)
class Role:
    """A role in one layer of one model."""

    axes: Axes
    cut: tuple[str, ...]
    traits: Trait
    experts: int  # 0 unless each routed expert has its own
    biased: bool
    place: tuple[int, int]  # before, in or after the layers; then the order there
    label: str = ""  # what `{label}` stands for in its stored names


@dataclass(frozen=True)
class Geometry:
    """Every role of a model, by layer. Those outside the layers are under None."""

    by_layer: Mapping[int | None, Mapping[str, Role]]

    def __getitem__(self, key: Key) -> Role:
        return self.by_layer[key.layer][key.role]

    def get(self, key: Key) -> Role | None:
        roles = self.by_layer.get(key.layer)
        return roles.get(key.role) if roles else None

    def has(self, role: str) -> bool:
        """Return whether any layer has this role."""
        return any(role in roles for roles in self.by_layer.values())

    def shape(self, key: Key) -> Shape:
        return self[key].axes.shape(key.part)

    def traits(self, key: Key) -> Trait:
        traits = self[key].traits
        return traits | Trait.BIAS | Trait.FLOAT32 if key.part == BIAS else traits

    def keys(self, without: Trait = Trait.NONE, *, one_expert: bool = False) -> Iterator[Key]:
        """Yield every tensor that the model can have, but for roles with any of these traits."""
        for layer, roles in self.by_layer.items():
            for name, role in roles.items():
                if role.traits & without:
                    continue
                for expert in range(role.experts)[: 1 if one_expert else None] or (None,):
                    yield Key(name, layer, expert)
                    if role.biased:
                        yield Key(name, layer, expert, BIAS)

    @property
    def tensor_count(self) -> int:
        every = (role for roles in self.by_layer.values() for role in roles.values())
        return sum((role.experts or 1) * (1 + role.biased) for role in every)

    def resized(self, axes_of: Callable[[str, Role], Axes]) -> Geometry:
        """Return the same roles with other sizes, such as one rank's."""
        return Geometry(
            {
                layer: {name: replace(r, axes=axes_of(name, r)) for name, r in roles.items()}
                for layer, roles in self.by_layer.items()
            }
        )
