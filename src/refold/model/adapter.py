"""A LoRA adapter in the middle: unfused updates, addressed like the weights that they change."""

import math
from dataclasses import dataclass, field

from refold.lazy.tensor import Shape, Tensor
from refold.model.config import Config
from refold.model.model import Model, Origin
from refold.model.roles import Key
from refold.storage.blob import Blob

Target = Key | str  # a role, or the HF name of a tensor that has none

# The `--set` keys that describe an adapter, whether it is the source or is given to `--lora`.
ALPHA, FAN_IN_FAN_OUT = "lora_alpha", "fan_in_fan_out"
SETTINGS = (ALPHA, FAN_IN_FAN_OUT)


@dataclass(frozen=True)
class Update:
    """W + scale * B A, with W as [outputs, inputs] in the order of the role's axes.

    For a tensor that holds every expert, A and B have the experts as a first axis. The update of
    a role never does.
    """

    a: Tensor  # [rank, inputs]; the parts of a fused module share one object
    b: Tensor  # [outputs, rank]
    alpha: float
    rslora: bool = False
    magnitude: Tensor | None = None  # DoRA's, [outputs]
    bias: Tensor | None = None  # [outputs], added to the base's bias with the same scale
    # The layer's outputs are the columns of W, as in an embedding or GPT-2. A and B still multiply
    # to W's shape, so each is the transpose of PEFT's other; `magnitude` and `bias` follow columns.
    by_columns: bool = False

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)

    @property
    def shape(self) -> Shape:
        """That of W."""
        return (*self.b.shape[:-1], self.a.cols)


@dataclass(frozen=True)
class Adapter:
    base: Model  # the base model's family and facts, as far as they are known; it has no tensors
    updates: dict[Target, Update]
    saved: dict[Target, Tensor] = field(default_factory=dict)  # these replace the base's, whole
    description: Config = field(default_factory=dict)  # PEFT's fields that change no number
    files: dict[str, Blob] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    hf_names: bool = True  # false if targets keep a format's own names, for want of a base

    @property
    def parameters(self) -> int:
        parts = [t for u in self.updates.values() for t in (u.a, u.b, u.magnitude, u.bias) if t]
        return sum(tensor.size for tensor in {*parts, *self.saved.values()})
