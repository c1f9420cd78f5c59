"""A LoRA adapter in the middle: unfused updates, addressed like the weights that they change."""

import math
from dataclasses import dataclass, field

from refold.lazy.tensor import Tensor
from refold.model.config import Config
from refold.model.model import Model, Origin
from refold.model.roles import Key
from refold.storage.blob import Blob

Target = Key | str  # a role, or the HF name of a tensor that has none


@dataclass(frozen=True)
class Update:
    """W + scale * B A, with W as [outputs, inputs] in the order of the role's axes."""

    a: Tensor  # [rank, inputs]; the parts of a fused module share one object
    b: Tensor  # [outputs, rank]
    alpha: float
    rslora: bool = False
    magnitude: Tensor | None = None  # DoRA's, [outputs]
    bias: Tensor | None = None  # [outputs], added to the base's bias with the same scale

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


@dataclass(frozen=True)
class Adapter:
    base: Model  # the base model's family and facts, as far as they are known; it has no tensors
    updates: dict[Target, Update]
    saved: dict[Target, Tensor] = field(
        default_factory=dict
    )  # whole tensors that replace the base's
    description: Config = field(default_factory=dict)  # PEFT's fields that change no number
    files: dict[str, Blob] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)

    @property
    def parameters(self) -> int:
        parts = [t for u in self.updates.values() for t in (u.a, u.b, u.magnitude, u.bias) if t]
        return sum(tensor.size for tensor in {*parts, *self.saved.values()})
