"""What Gemma 3n and 4 share: an embedding for each layer, and layers that reuse keys and values."""

from dataclasses import replace

from refold.model.config import Config
from refold.model.part import LAYER, Part, Parts, When, every, roles
from refold.model.parts.attention import attention
from refold.model.parts.norms import norm
from refold.model.traits import Trait

PER_LAYER_SIZE, PER_LAYER_VOCAB = "hidden_size_per_layer_input", "vocab_size_per_layer_input"
SHARED_LAYERS = "num_kv_shared_layers"

_AXES = {"hidden": "hidden_size", "depth": "num_hidden_layers", "width": PER_LAYER_SIZE}
PER_LAYER_EMBEDDING = Part(
    roles(Trait.LOOKUP, layer_embed="token | depth width")
    | roles(layer_embed_mix="depth width | hidden")
    | roles(Trait.NORM, layer_embed_norm="width"),
    {**_AXES, "token": PER_LAYER_VOCAB},
)
PER_LAYER_INPUT = (
    Part(roles(layer_input_gate="width | hidden", layer_input_up="hidden | width"), _AXES),
    norm("layer_input_norm"),
)


def reuses_keys(facts: Config) -> bool:
    """Test for a late layer, which attends to the keys and values of an earlier one of its kind."""
    return bool(facts[LAYER] >= facts["num_hidden_layers"] - (facts[SHARED_LAYERS] or 0))


_SHARING = Part(restate=lambda f: {"reuses_keys": reuses_keys(f)}, restated=(SHARED_LAYERS,))


def sharing_attention(*, values: bool = True) -> Parts:
    """Attention with norms on q, k and v, and no scale. Without `values`, k serves as v.

    A layer that reuses keys may still store weights for them, as the releases do.
    """
    whole, *positions = every(attention(qk_norm="shared"))
    held = {name: role for name, role in whole.roles.items() if values or name != "v"}
    own = replace(whole, roles=held, code={"attention_scale": 1.0, "v_norm": True})
    unused = {
        name: replace(role, traits=role.traits | Trait.OPTIONAL)
        for name, role in held.items()
        if name in ("k", "v", "k_norm")
    }
    return When(reuses_keys, replace(own, roles=held | unused), own), _SHARING, *positions
