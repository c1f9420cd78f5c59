"""How much an error in each tensor moves a model's predictions, as a KL divergence.

The constants were fitted to the Fisher information of SmolLM2-135M, DistilGPT-2 and Pythia-70M.
"""

import re
from collections.abc import Sequence

from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.traits import Trait, layer_in_name
from refold.quantize.importance import mtp_layers
from refold.quantize.sampled_errors import Errors

# For a relative squared error of 1 in this role of every layer.
_IN_LAYERS = {"q": 1.0, "k": 1.8, "v": 2.2, "o": 1.2}
_OTHER_ROLES = 2.8  # above all the FFN's
_AT_THE_ENDS = 3.0  # a factor on those in the first and the last layer
_USUAL_SCORE_SIGNAL = 2.0  # the mean square of a query or key that the figures above are for
_EMBEDDING = 0.7  # for a relative squared error of 1
_HEAD = 0.35  # for a squared error of 1 in each logit
# A factor on layers that only draft further tokens, worth about a bit for each weight. Not fitted.
_MTP = 0.25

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
_AROUND_STEM = re.compile(r"^blk\.\d+\.|\.weight$")


class Sensitivity:
    """`entries` are all the matrices of the output."""

    def __init__(self, model: Model, entries: Sequence[Entry], has_imatrix: bool) -> None:
        self._model = model
        self._tied = not any("head" in _roles(entry) for entry in entries)
        self._drafting = mtp_layers(entry.name for entry in entries)
        self._layers = 1 + max(
            {_layer(entry) or 0 for entry in entries} - self._drafting, default=0
        )
        names = (*(key.role for key in model.tensors), *model.extras)
        self._scores_grow = has_imatrix and not any("q_norm" in name for name in names)

    def of(self, entry: Entry, errors: Errors) -> float:
        """Return the divergence for each unit of `errors.noise`."""
        layer = _layer(entry)
        is_table = bool(entry.keys) and Trait.LOOKUP in entry.traits and layer is None
        roles = ["embed"] if is_table else _roles(entry)
        relative = sum(self._of_role(role, layer, errors) for role in roles)
        if layer in self._drafting:
            relative *= _MTP
        absolute = _HEAD * self._logit_scale() ** 2 if self.is_head(entry) else 0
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

    def is_head(self, entry: Entry) -> bool:
        if not self._tied:
            return "head" in _roles(entry)
        return "embed" in _roles(entry) and not entry.name.startswith("per_layer")

    def _logit_scale(self) -> float:
        facts = self._model.facts if self._model.family else {}
        return float((facts.get("logit_scale") or 1) / (facts.get("logits_scaling") or 1))


def _roles(entry: Entry) -> list[str]:
    if entry.keys:
        return list(dict.fromkeys(_SAME_WORK.get(key.role, key.role) for key in entry.keys))
    return _ROLES_BY_NAME.get(_AROUND_STEM.sub("", entry.name), "other").split()


def _layer(entry: Entry) -> int | None:
    return entry.keys[0].layer if entry.keys else layer_in_name(entry.name)
