"""How far calibration may move a weight before rounding it, which `diff` then allows for."""

import math
from collections.abc import Iterable

from refold.model.model import Model
from refold.tensors.codec import Codec

# What a calibrated output says of itself: in a GGUF's keys, and in a config.json.
GGUF_KEY, CONFIG_KEY = "refold.calibrated", "refold_calibrated"
_MOST = 0.5


def is_calibrated(model: Model) -> bool:
    return GGUF_KEY in (model.origin.metadata or {}) or CONFIG_KEY in (model.origin.config or {})


def typical_error(tensors: Iterable[tuple[Codec, int]]) -> float:
    """Return the RMS of the errors of the quantized types, given each tensor's type and size."""
    quantized = [(codec.error, size) for codec, size in tensors if codec.quantized]
    total = sum(size for _, size in quantized)
    return math.sqrt(sum(error**2 * size for error, size in quantized) / (total or 1))


def drift(codec: Codec, typical: float) -> float:
    """Return the largest correction of a row, as a share of its length.

    It makes up for the errors of other tensors, so it follows the model's typical error too.
    """
    return min(1.25 * max(codec.error, typical), _MOST)
