"""Muse Glimmer's language model: gated attention, norms without weights, and four with."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import PAIRS, Constant, InGguf
from refold.families.common.gguf_layers import SLIDING_LAYERS
from refold.families.common.hf import ATTENTION, ATTENTION_BIAS, OUTPUT_NORMS, InHf
from refold.families.common.multimodal import INSIDE, Alone, Multimodal
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.config_map import Facts, real, whole
from refold.model.part import LAYER, Part
from refold.model.parts.attention import attention
from refold.model.parts.decoder import HEAD, decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import (
    ATTN_NORM,
    ATTN_OUT_NORM,
    MLP_NORM,
    MLP_OUT_NORM,
    norm,
    rms_norms,
)
from refold.model.parts.positions import FULL, SLIDING, rotary_where
from refold.model.traits import Trait

_BASES, _CAP = "layer_rope_theta", "final_logit_softcapping"


def _bases(facts: Facts, kinds: list[str]) -> list[float]:
    """transformers reads these only as flags: 0 is a layer without positions."""
    return [facts["rope_theta"] if kind == SLIDING else 0 for kind in kinds]


def _derived(facts: Config) -> Config:
    usual = [SLIDING if i % 4 else FULL for i in reversed(range(facts["num_hidden_layers"]))]
    return {
        "layer_types": facts["layer_types"] or usual,
        _BASES: facts[_BASES] or _bases(facts, usual),
        "hidden_act": facts["hidden_activation"],
    }


_POSITIONS = rotary_where(lambda facts: facts[_BASES][facts[LAYER]], _BASES)
_TOWER = decoder(
    (
        ATTN_NORM,
        attention(gate=True, positions=_POSITIONS),
    ),
    (ATTN_OUT_NORM, MLP_NORM, mlp(), MLP_OUT_NORM),
    Part(code={"qk_norm": "without weights", "embedding_norm": "without weights"}),
    norms=rms_norms(offset=1.0),
    head=(norm("final_norm", Trait.UNSHIFTED), HEAD),
)
_KEY_NORM = Constant(lambda facts: (facts["head_dim"],), 1.0)
_GGUF = InGguf(
    "muse-glimmer",
    {**PAIRS, "blk.{layer}.attn_gate": "q_gate"},
    {
        "attention.sliding_window": whole("sliding_window", required=True),
        "attention.sliding_window_pattern": SLIDING_LAYERS,
        "logit_scale": real("output_multiplier"),
        _CAP: real(_CAP, 30.0),
    },
    implied={_BASES: lambda facts: _bases(facts, facts["layer_types"])},
    head="required",
    constants={
        "blk.{layer}.attn_q_norm.weight": replace(_KEY_NORM, value="qk_scale_factor"),
        "blk.{layer}.attn_k_norm.weight": _KEY_NORM,
    },
)

MUSE_GLIMMER = Family(
    "muse_glimmer_text",
    "MuseGlimmerForConditionalGeneration",
    _TOWER,
    defaults(without="hidden_act", vocab=202048, hidden=6656, ff=19968, layers=52, kv_heads=2)
    | defaults({}, head_dim=128, context=131072, rms_norm_eps=1e-5, hidden_activation="silu")
    | {"sliding_window": 2048, "layer_types": None, _BASES: None, "post_norm_eps": 1e-8}
    | {_CAP: 20.0, "qk_scale_factor": 3.87, "output_multiplier": 26**-0.5},
    (InHf({**OUTPUT_NORMS, ATTENTION + "gate_proj": "q_gate"}), _GGUF, Alone(None)),
    biases=ATTENTION_BIAS,
    derive=_derived,
)

FAMILIES = [MUSE_GLIMMER]
WRAPPERS = [Multimodal("muse_glimmer", MUSE_GLIMMER.architecture, MUSE_GLIMMER.name, INSIDE)]
