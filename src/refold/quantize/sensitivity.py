"""How much an error in each tensor moves a model's predictions, as a KL divergence.

The constants were fitted to the Fisher information of SmolLM2-135M, DistilGPT-2 and Pythia-70M.
"""

import re
from collections.abc import Sequence

import numpy as np

from refold.lazy.codec import F32
from refold.lazy.index import Array
from refold.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.roles import BIAS, WEIGHT, Key
from refold.quantize.sampled_errors import Errors

# For a relative squared error of 1 in this role of every layer.
_IN_LAYERS = {"q": 1.0, "k": 1.8, "v": 2.2, "o": 1.2}
_OTHER_ROLES = 2.8  # above all the FFN's
_AT_THE_ENDS = 3.0  # a factor on those in the first and the last layer
_USUAL_SCORE_SIGNAL = 2.0  # the mean square of a query or key that the figures above are for
_EMBEDDING = 0.7  # for a relative squared error of 1
_HEAD = 0.35  # for a squared error of 1 in each logit

_SAME_WORK = {"q_up": "q", "k_up": "k", "k_rope": "k", "v_up": "v"}
_ROLES_BY_NAME = {  # for an architecture that has no family
    "token_embd": "embed",
    "per_layer_token_embd": "embed",
    "output": "head",
    "attn_qkv": "q k v",
    "attn_kv_b": "k v",
    "attn_output": "o",
    **{f"attn_{role}{suffix}": role for role in "qkv" for suffix in ("", "_b")},
}
_NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?(.*?)(?:\.weight)?")


class Sensitivity:
    """`entries` are all the matrices of the output."""

    def __init__(self, model: Model, entries: Sequence[Entry], has_imatrix: bool) -> None:
        self._model = model
        self._tied = not any("head" in _roles(entry) for entry in entries)
        self._layers = 1 + max((_layer(entry) or 0 for entry in entries), default=0)
        names = (*(key.role for key in model.tensors), *model.extras)
        self._scores_grow = has_imatrix and not any("q_norm" in name for name in names)

    def estimated_inputs(self, entry: Entry) -> Array | None:
        """Returns the mean square of each input of the head, as the last norm suggests it.

        An importance matrix has no entry for a tied head, and by default none for another.
        """
        gain, bias = self._last_norm(WEIGHT), self._last_norm(BIAS)
        if not self._is_head(entry) or gain is None or gain.shape != (entry.tensor.cols,):
            return None
        offset = self._model.family.norm_offset if self._model.family else 0
        squares: Array = np.square(gain + offset) + (0 if bias is None else np.square(bias))
        return squares

    def of(self, entry: Entry, errors: Errors) -> float:
        """Returns the divergence for each unit of `errors.noise`."""
        relative = sum(self._of_role(role, _layer(entry), errors) for role in _roles(entry))
        absolute = _HEAD * self._logit_scale() ** 2 if self._is_head(entry) else 0
        return absolute + (relative / errors.signal if errors.signal else 0)

    def _of_role(self, role: str, layer: int | None, errors: Errors) -> float:
        if role in ("embed", "head"):
            return _EMBEDDING if role == "embed" else 0
        factor = 1.0
        if role in ("q", "k") and self._scores_grow:
            # Softmax sees absolute errors, so where scores are large a small share of them counts.
            factor = (1 + errors.signal / _USUAL_SCORE_SIGNAL) / 2
        elif role not in _IN_LAYERS and layer in (0, self._layers - 1):
            factor = _AT_THE_ENDS
        return factor * _IN_LAYERS.get(role, _OTHER_ROLES) / self._layers

    def _is_head(self, entry: Entry) -> bool:
        return ("embed" if self._tied else "head") in _roles(entry)

    def _last_norm(self, part: str) -> Array | None:
        model = self._model
        by_name = model.extras.get(f"output_norm.{part}")
        tensor = model.tensors.get(Key("final_norm", part=part), by_name)
        return None if tensor is None else tensor.array(F32.dtype)

    def _logit_scale(self) -> float:
        facts = self._model.facts if self._model.family else {}
        return float((facts.get("logit_scale") or 1) / (facts.get("logits_scaling") or 1))


def _roles(entry: Entry) -> list[str]:
    if entry.keys:
        return list(dict.fromkeys(_SAME_WORK.get(key.role, key.role) for key in entry.keys))
    return _ROLES_BY_NAME.get(_parts_of_name(entry)[1], "other").split()


def _layer(entry: Entry) -> int | None:
    return entry.keys[0].layer if entry.keys else _parts_of_name(entry)[0]


def _parts_of_name(entry: Entry) -> tuple[int | None, str]:
    match = _NAME.fullmatch(entry.name)
    return (match[1] and int(match[1]), match[2]) if match else (None, entry.name)
