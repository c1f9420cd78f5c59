"""What an engine keeps in memory of the tokens so far: keys, values and recurrent states."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from refold.model.assumptions import assumed_facts
from refold.model.model import Model
from refold.model.part import LAYER
from refold.model.parts.positions import SLIDING
from refold.model.roles import Role, length
from refold.model.spelling import Spelling
from refold.model.traits import Trait

_STEP = 256  # both engines allocate tokens in multiples of this
_STATE_BYTES = 4
_CHUNKED = "chunked_attention"


class Keeping(NamedTuple):
    """How one engine keeps its cache, for one sequence and with its default settings."""

    engine: str
    batch: int  # tokens of a prompt that it takes at once, and holds beyond a window
    value_bytes: int = 2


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
    if not model.family or model.refusal:
        return None
    facts = model.facts | (assumed_facts(spelling.assumes, model.facts) if spelling else {})
    windows = {SLIDING: facts.get("sliding_window"), _CHUNKED: facts.get("attention_chunk_size")}
    kinds = facts.get("layer_types") or [None] * model.layers
    layers = []
    for number, kind in enumerate(kinds[: model.layers]):
        roles = model.geometry.by_layer[number]
        layers.append(_Layer(_count_per_token(roles), windows.get(kind), _count_state(roles)))
    return Cache(layers, keeping)


def _count_per_token(roles: Mapping[str, Role]) -> int:
    def rows(*names: str) -> int:
        held = (roles[name] for name in names if name in roles)
        # Optional keys are those of a layer that reuses an earlier layer's.
        return sum(length(role.axes.outputs) for role in held if Trait.OPTIONAL not in role.traits)

    if "kv_down" in roles:
        return rows("kv_down", "k_rope", "index_k")
    if "decay_down" in roles:
        return 0
    return rows("k", "v" if "v" in roles else "k", "index_k")


def _count_state(roles: Mapping[str, Role]) -> int:
    sizes = {axis: n for role in roles.values() for side in (role.axes.outputs, role.axes.inputs) for axis, n in side}
    kernels = (role.axes for role in roles.values() if role.axes.inputs[:1] == (("kernel", sizes.get("kernel")),))
    total = sum(length(axes.outputs) * (sizes["kernel"] - 1) for axes in kernels)
    for role, axis in (("ssm_x", "state"), ("lin_v", "key_dim"), ("decay_up", "lin_dim")):
        total += length(roles[role].axes.outputs) * sizes[axis] if role in roles else 0
    return total
