"""A LoRA adapter in the middle: unfused updates, addressed like the weights that they change."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from refold.basics.errors import RefoldError
from refold.model.config import Config
from refold.model.model import Model, Origin
from refold.model.roles import Key
from refold.storage.blob import Blob
from refold.tensors import ops
from refold.tensors.codec import FLOATS
from refold.tensors.tensor import Shape, Tensor

Target = Key | str  # a role, or the HF name of a tensor that has none

# The `--set` keys that describe an adapter, whether it is the source or is given to `--lora`.
ALPHA, FAN_IN_FAN_OUT, INITIALIZATION = "lora_alpha", "fan_in_fan_out", "init_lora_weights"
RSLORA = "use_rslora"
SETTINGS = (ALPHA, FAN_IN_FAN_OUT, INITIALIZATION, RSLORA)
UNGATHERED = (
    "ZeRO-3 and FSDP leave such a file when the parameters are not gathered before saving. "
    "Convert the trainer's own checkpoint, or save again with the full state dict."
)


@dataclass(frozen=True)
class Update:
    """W + scale * B A, with W as [outputs, inputs] in the order of the role's axes.

    For a tensor that holds every expert, A and B have the experts as a first axis. The update of
    a role never does. A tensor without a role may be stored transposed, which only a merge sees.
    """

    a: Tensor  # [rank, inputs]; the parts of a fused module share one object
    b: Tensor  # [outputs, rank]
    alpha: float
    rslora: bool = False
    magnitude: Tensor | None = None  # DoRA's, [outputs]
    bias: Tensor | None = None  # [outputs], added to the base's bias with the same scale
    # The layer's outputs are W's columns, as in an embedding. `magnitude` and `bias` follow them.
    by_columns: bool = False
    kernel: Shape = ()  # a convolution's, whose inputs are its channels at each of these places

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

    def transposed(self) -> Update:
        """Return the update of W's transpose, or of each expert's."""
        a, b = (_transpose_factor(factor) for factor in (self.b, self.a))
        return replace(self, a=a, b=b, by_columns=not self.by_columns)


@dataclass(frozen=True)
class TrainedTokens:
    """The rows of an embedding or a head that replace those of a few tokens."""

    ids: tuple[int, ...]
    rows: Tensor


def _transpose_factor(factor: Tensor) -> Tensor:
    if len(factor.shape) == 2:
        return ops.transpose(factor)
    return ops.stack([ops.transpose(one) for one in ops.unstack(factor)])


def checked_update(name: str, a: Tensor, b: Tensor, alpha: float, axes: int = 2) -> Update:
    """Return an update from stored factors, which may be anything."""
    kernel = a.shape[axes:]
    if kernel and b.shape[axes:] == (1,) * len(kernel) and a.size and b.size:
        a, b = (ops.reshape(t, (t.shape[0], t.size // t.shape[0])) for t in (a, b))
    shaped = len(a.shape) == len(b.shape) == axes and a.size and b.size
    if not shaped or a.shape[:-2] != b.shape[:-2] or a.shape[-2] != b.cols:
        cause = "The adapter may be one rank's share." if shaped else UNGATHERED
        raise RefoldError(
            f"{name}: A is {list(a.shape)} and B is {list(b.shape)}, which are not the factors of "
            f"one update. {cause}"
        )
    for factor in (a, b):
        require_weights(name, factor)
    return Update(a, b, alpha, kernel=kernel)


def misfit(name: object, shape: Shape, own: Shape, is_an_end: bool) -> str:
    """Return the error for an update of this `shape`, whose tensor has its `own`."""
    text = f"The adapter changes {name} as {list(shape)}, but in this model it is {list(own)}."
    if is_an_end and shape[1:] == own[1:]:
        return (
            f"{text} It was trained with a vocabulary of {shape[0]:,} tokens, and holds no "
            "embedding for them. Give the resized model, or save with save_embedding_layers=True."
        )
    return f"{text} It was trained on another model."


def require_weights(name: str, tensor: Tensor) -> None:
    if tensor.codec not in FLOATS and not tensor.codec.quantized:
        raise RefoldError(f"{name}: is {tensor.codec.name}, and an adapter holds floats.")


def checked_alpha(value: object, where: str) -> float:
    """Zero is refused: PEFT takes it to mean no update, and llama.cpp a scale of 1."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-9 < abs(value) < 1e9:
        found = "states no alpha" if value is None else f"has an alpha of {value!r:.40}"
        raise RefoldError(
            f"{where}: {found}, so the adapter's scale is unknown. "
            f"Give the alpha that it was trained with: --set {ALPHA}=N."
        )
    return value


@dataclass(frozen=True)
class Adapter:
    base: Model  # the base model's family and facts, as far as they are known; it has no tensors
    updates: dict[Target, Update]
    saved: dict[Target, Tensor] = field(default_factory=dict)  # these replace the base's, whole
    description: Config = field(default_factory=dict)  # PEFT's fields that change no number
    files: dict[str, Blob] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    hf_names: bool = True  # false if targets keep a format's own names, for want of a base
    tokens: dict[Target, TrainedTokens] = field(default_factory=dict)  # applied after `saved`

    @property
    def parameters(self) -> int:
        parts = [t for u in self.updates.values() for t in (u.a, u.b, u.magnitude, u.bias) if t]
        parts += [tokens.rows for tokens in self.tokens.values()]
        return sum(tensor.size for tensor in {*parts, *self.saved.values()})
