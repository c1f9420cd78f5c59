"""The names and config keys that RTP-LLM's classes share."""

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.model.config import Facts, rope_type
from refold.model.keys import Keys, written
from refold.model.parts.positions import WINDOW
from refold.model.rows import join, shared, transposed

DECODER = shared(
    {
        "global.embedding{|}": "embed",
        "global.lm_head{|_b}": "head",
        "layers.{layer}.pre_layernorm_weights.{gamma|beta}": "attn_norm",
        "layers.{layer}.self_attention_weights.q_layernorm.{gamma|beta}": "q_norm",
        "layers.{layer}.self_attention_weights.k_layernorm.{gamma|beta}": "k_norm",
        "layers.{layer}.post_layernorm_weights.{gamma|beta}": "mlp_norm",
        "global.final_layernorm.{gamma|beta}": "final_norm",
        "layers.{layer}.self_attention_weights.query_weight.{kernel|bias}": transposed(
            join("q k v")
        ),
        "layers.{layer}.self_attention_weights.attention_output_weight.{kernel|bias}": transposed(
            "o"
        ),
        "layers.{layer}.ffn_weights.intermediate_weight.{kernel|bias}": transposed("gate"),
        "layers.{layer}.ffn_weights.intermediate_weight3.{kernel|bias}": transposed("up"),
        "layers.{layer}.ffn_weights.intermediate_weight2.{kernel|bias}": transposed("down"),
    }
)
FUSED_GATE_UP = shared(
    {"layers.{layer}.ffn_weights.intermediate_weight13.{kernel|bias}": transposed(join("gate up"))}
)
_ORIGINAL = "original_max_position_embeddings"
_ROPE_KEYS = {
    "linear": (),
    "yarn": ("beta_fast", "beta_slow"),
    "llama3": ("low_freq_factor", "high_freq_factor"),
}


def _rope_scaling(facts: Facts) -> Document | None:
    """Return the keys that the engine reads. If any other matters, the model is refused later."""
    scaling = facts["rope_scaling"]
    kind = rope_type(scaling)
    if kind not in _ROPE_KEYS:
        return None
    if kind == "yarn" and _ORIGINAL not in scaling:
        raise RefoldError(
            f"RTP-LLM needs a length for yarn. Give --set rope_scaling.{_ORIGINAL}=N."
        )
    keys = ("factor", _ORIGINAL, *_ROPE_KEYS[kind])
    return {"rope_type": kind} | {key: scaling[key] for key in keys if key in scaling}


SCALED: Keys = {"rope_scaling": written(_rope_scaling)}
UNSCALED: Keys = {"rope_scaling": written(lambda _: None)}  # for a class that reads no scaling


def has_window(facts: Facts) -> bool:
    return bool(WINDOW.maths(dict(facts))["sliding_window"])
