"""How far apart two engines' predictions are, and how far the storage types let them be."""

import math
from dataclasses import dataclass

import numpy as np

from refold.tensors.codec import F64
from refold.tensors.index import Array
from refold.tensors.tensor import Tensor

# KL divergence grows with the square of the weights' relative error. A model that is sure of
# little changes little, so the first factor is for each nat that it knows beyond a uniform guess.
_KL_PER_NAT, _KL_AT_MOST = 60.0, 120.0
_LEAST_ERROR = 0.001  # engines approximate functions such as GELU about this well
_IGNORED = 0.02  # the worst positions, where a near tie may have chosen another expert
_TAIL = 128  # positions; a fault of long contexts shows only at the end


@dataclass(frozen=True)
class Agreement:
    kl: float  # the mean, in nats
    judged_kl: float  # without the worst positions; over all, or over the last if that is more
    allowed_kl: float
    same_top: float  # the share of positions with the same likeliest token
    least_same_top: float

    @property
    def passed(self) -> bool:
        return self.judged_kl <= self.allowed_kl and self.same_top >= self.least_same_top


def agreement(a: Tensor, b: Tensor, positions: int, error: float) -> Agreement:
    """Compare the first rows of two sets of logits. `error` is that of both sides' types."""
    tokens = range(min(a.cols, b.cols))  # one may be padded
    kl, known, same = np.empty(positions), np.empty(positions), np.empty(positions, bool)
    for row in range(positions):
        p, q = (_log_softmax(t.read(range(row, row + 1), tokens, F64.dtype)[0]) for t in (a, b))
        with np.errstate(all="ignore"):
            possible, weights = ~np.isneginf(p), np.exp(p)
            kl[row] = weights[possible] @ (p - q)[possible]
            known[row] = math.log(len(tokens)) + weights[possible] @ p[possible]
        same[row] = p.argmax() == q.argmax()
    kl = np.where(np.isnan(kl), np.inf, kl).clip(0)
    error = math.hypot(error, _LEAST_ERROR)
    factor = min(_KL_PER_NAT * float(np.nan_to_num(known).mean()), _KL_AT_MOST)
    judged = max(_trimmed_mean(kl), _trimmed_mean(kl[-_TAIL:])) if kl.max() < np.inf else math.inf
    least = max(0.0, 0.97 - 10 * error - 2 / positions)
    return Agreement(float(kl.mean()), judged, factor * error**2, float(same.mean()), least)


def _log_softmax(logits: Array) -> Array:
    with np.errstate(all="ignore"):
        shifted = logits - logits.max()
        return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def _trimmed_mean(values: Array) -> float:
    return float(np.sort(values)[: math.ceil(len(values) * (1 - _IGNORED))].mean())
