"""What an engine keeps in memory of the tokens so far: keys, values and recurrent states."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from refold.model.assumptions import assumed_facts
from refold.model.model import Model
from refold.model.parts.positions import SLIDING
from refold.model.roles import HEAD, Role, length
from refold.model.rows import only
from refold.model.spelling import Spelling
from refold.model.traits import Trait

_STEP = 256  # both engines allocate tokens in multiples of this
_STATE_BYTES = 4
_CHUNKED = "chunked_attention"
# A recurrent state has, for each output of one of these roles, a vector along this axis.
_STATES = {"ssm_x": "state", "lin_v": "key_dim", "decay_up": "lin_dim"}


class Keeping(NamedTuple):
    """How one engine keeps its cache, for one sequence and with its default settings."""

    engine: str
    batch: int  # tokens of a prompt that it takes at once, and holds beyond a window
    value_bytes: int = 2
    index_copies: int = 1  # of the keys of sparse attention's indexer


# src/llama-kv-cache-iswa.cpp and llama-memory-recurrent.cpp, with F16 keys and values.
IN_LLAMA_CPP = Keeping("llama.cpp", 512)


class _Layer(NamedTuple):
    per_token: int  # values
    window: int | None
    state: int  # values, however many tokens there are


class Cache(NamedTuple):
    layers: list[_Layer]
    keeping: Keeping

    @property
    def bytes_per_token(self) -> int:
        """What each further token adds, once the sliding windows are full."""
        growing = sum(layer.per_token for layer in self.layers if not layer.window)
        return growing * self.keeping.value_bytes

    def size(self, tokens: int) -> int:
        """Return the bytes for a context of so many tokens."""
        total = 0
        for per_token, window, state in self.layers:
            held = min(tokens, window + self.keeping.batch) if window else tokens
            total += per_token * self.keeping.value_bytes * math.ceil(held / _STEP) * _STEP
            total += state * _STATE_BYTES
        return total


def find_cache(model: Model, spelling: Spelling | None, keeping: Keeping) -> Cache | None:
    """Return a model's cache in the engine of this spelling, or None if it cannot be told."""
    if not model.family or model.family.own_cache or model.refusal or not model.geometry.get(HEAD):
        return None
    by_layer = [model.geometry.by_layer[number] for number in range(model.layers)]
    # Each engine has its own way with compressed attention, and with an indexer of whole keys.
    if any("kv" in roles or {"index_k", "k"} <= roles.keys() for roles in by_layer):
        return None
    facts = model.facts | (assumed_facts(spelling.assumes, model.facts) if spelling else {})
    windows = {SLIDING: facts.get("sliding_window"), _CHUNKED: facts.get("attention_chunk_size")}
    kinds = facts.get("layer_types") or [""] * model.layers
    # An engine keeps the latent only if it has `k_up` apart, to multiply the queries with.
    expands = spelling is not None and not only(spelling.rows, ["k_up"])
    layers = [
        _Layer(_count_per_token(roles, keeping, expands), windows.get(kind), _count_state(roles))
        for roles, kind in zip(by_layer, kinds, strict=False)
    ]
    return Cache(layers, keeping)


def estimate_working_memory(model: Model, keeping: Keeping) -> int:
    """Return the bytes of one batch's logits, or of its widest layer's activations, in F32."""
    vocabulary, hidden = model.geometry.shape(HEAD)
    layers = (model.geometry.by_layer[number].values() for number in range(model.layers))
    widest = max(length(role.axes.outputs) for roles in layers for role in roles)
    return 4 * keeping.batch * (max(vocabulary, 3 * widest) + 2 * hidden)


def _count_per_token(roles: Mapping[str, Role], keeping: Keeping, expands_latent: bool) -> int:
    def rows(*names: str) -> int:
        held = (roles[name] for name in names if name in roles)
        # Optional keys are those of a layer that reuses an earlier layer's.
        return sum(length(role.axes.outputs) for role in held if Trait.OPTIONAL not in role.traits)

    if "kv_down" in roles and expands_latent:
        return rows("k_up", "v_up") + _axis_sizes(roles)["head"] * rows("k_rope")
    if "kv_down" in roles:
        return rows("kv_down", "k_rope") + keeping.index_copies * rows("index_k")
    return 0 if "decay_up" in roles else rows("k", "v" if "v" in roles else "k")


def _count_state(roles: Mapping[str, Role]) -> int:
    """Return the values of a layer's recurrent state, and the last inputs of its convolutions."""
    sizes = _axis_sizes(roles)
    kernels = (role.axes for role in roles.values() if "kernel" in dict(role.axes.inputs))
    total = sum(length(axes.outputs) * (length(axes.inputs) - 1) for axes in kernels)
    for role, axis in _STATES.items():
        total += length(roles[role].axes.outputs) * sizes[axis] if role in roles else 0
    return total


def _axis_sizes(roles: Mapping[str, Role]) -> dict[str, int]:
    return dict(axis for role in roles.values() for axis in (*role.axes.outputs, *role.axes.inputs))
