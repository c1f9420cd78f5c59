"""Rotary positions and sliding windows, which configs state in many ways."""

import math
from collections.abc import Mapping

from refold.model.config import LOCAL_ROPE, Config, rope_type
from refold.model.part import Formula, Part, Parts, When, of_kind

SLIDING, FULL = "sliding_attention", "full_attention"
HYBRID_KINDS = {FULL: "hybrid", SLIDING: "hybrid_sliding"}
WINDOW_FACTS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
_CONTEXT, _ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
_TEMPERATURE = "llama_4_scaling_beta"
_USUAL: Mapping[str, Config] = {"yarn": {"beta_fast": 32, "beta_slow": 1, "truncate": True}}


def full_every(period: int, facts: Config, others: str = SLIDING) -> list[str]:
    """Return the stated layer types, or else those in which each `period`-th has full attention."""
    layers = range(facts["num_hidden_layers"])
    return facts.get("layer_types") or [others if (i + 1) % period else FULL for i in layers]


def from_hybrid_kinds(kinds: list[str]) -> list[str]:
    """Return the kinds of layers of a class that calls them `hybrid` and `hybrid_sliding`."""
    plain = {own: kind for kind, own in HYBRID_KINDS.items()}
    return [plain.get(kind, kind) for kind in kinds]


def with_hybrid_kinds(config: Config, facts: Config) -> Config:
    """Return a config that lists its layers as such a class does."""
    return config | {"layer_types": [HYBRID_KINDS[kind] for kind in facts["layer_types"]]}


def windows_from(facts: Config, first: int | None = None) -> Config:
    """Return the window and the layer types, where those from `max_window_layers` on slide."""
    window = facts["sliding_window"] if facts["use_sliding_window"] else None
    first = facts["max_window_layers"] or 0 if first is None else first
    kinds = [SLIDING if window and i >= first else FULL for i in range(facts["num_hidden_layers"])]
    return {"sliding_window": window, "layer_types": facts["layer_types"] or kinds}


def rotary_fraction(part: int, whole: int) -> float:
    """Return a fraction that gives `part` back as `int(whole * fraction)`. 44 * (30 / 44) < 30."""
    fraction = part / whole
    return fraction if int(whole * fraction) == part else math.nextafter(fraction, math.inf)


def local_rope(facts: Config) -> Config:
    """Return the base and the fraction of the sliding layers, which default to the others'."""
    shared = ("rope_theta", "partial_rotary_factor")
    return {LOCAL_ROPE[key]: facts[LOCAL_ROPE[key]] or facts[key] for key in shared}


def _layer_types(facts: Config) -> Config:
    kind = SLIDING if facts["sliding_window"] else FULL
    return {"layer_types": facts["layer_types"] or [kind] * facts["num_hidden_layers"]}


def _window(facts: Config) -> Config:
    """Return the window and the kinds of layers. A window that spans the context is none."""
    kinds = facts["layer_types"]
    window = facts["sliding_window"] if SLIDING in kinds else None
    if window and window >= (facts.get(_CONTEXT) or math.inf):
        window = None
    own_rope = SLIDING in kinds and facts.get(LOCAL_ROPE["rope_theta"])
    matters = own_rope or (window and FULL in kinds)
    return {"sliding_window": window, "layer_types": kinds if matters else None}


def _rotary(facts: Config) -> Config:
    size, sections = facts["head_dim"], (facts["rope_scaling"] or {}).get("mrope_section")
    return {
        "rope_scaling": _plain_scaling(facts),
        "partial_rotary_factor": int(size * facts["partial_rotary_factor"]) / size,
        **({"mrope_section": sections} if sections else {}),
    }


def _settle_original_context(facts: Config) -> Config:
    """Return the original context. Of two statements, transformers takes the one at the top."""
    scaling, original = facts.get("rope_scaling"), facts.get(_ORIGINAL)
    if original and isinstance(scaling, dict) and rope_type(scaling) in ("yarn", "llama3"):
        return {"rope_scaling": scaling | {_ORIGINAL: original}}
    return {}


def _plain_scaling(facts: Config) -> Config | None:
    scaling = facts["rope_scaling"]
    kind = rope_type(scaling)
    if kind == "default":
        return None
    plain = {**_USUAL.get(kind, {}), **scaling, "rope_type": kind}
    if "short_factor" in plain and kind in ("longrope", "su", "yarn"):  # Phi-3's older names
        plain = {key: plain.get(key) for key in ("short_factor", "long_factor", "attention_factor")}
        original = facts.get(_ORIGINAL) or scaling.get(_ORIGINAL) or facts.get(_CONTEXT)
        plain |= {"rope_type": "longrope", _ORIGINAL: original}
    elif kind == "dynamic" or (kind == "yarn" and not plain.get(_ORIGINAL)):
        plain[_ORIGINAL] = facts.get(_CONTEXT)  # these stretch from the stated context
    others = ("type", "mrope_section", "mrope_interleaved", _CONTEXT, _TEMPERATURE)
    return {key: value for key, value in plain.items() if key not in others and value is not None}


def _query_temperature(facts: Config) -> Config:
    scaling = facts["rope_scaling"] or {}
    beta = scaling.get(_TEMPERATURE) or None
    return {_TEMPERATURE: beta, "temperature_period": beta and scaling.get(_ORIGINAL)}


WINDOW = Part(
    neutral={"sliding_window": None, "layer_types": None},
    derive=_layer_types,
    restate=_window,
    restated=WINDOW_FACTS,
)
ROTARY = Part(
    facts=("rope_theta",),
    neutral={"partial_rotary_factor": 1.0, "rope_scaling": None},
    restate=_rotary,
    restated=("rope_scaling", "partial_rotary_factor", _ORIGINAL),
    derive=_settle_original_context,
)
# With it, the facts of `ROTARY` are those of the other layers.
LOCAL_ROTARY = When(of_kind(SLIDING), Part(facts=tuple(LOCAL_ROPE.values())))
INTERLEAVED_PAIRS = Part(code={"rope_interleave": True})  # its code rotates neighbours
ALIBI = Part(code={"alibi": True})
QUERY_TEMPERATURE = Part(restate=_query_temperature)  # queries grow with the log of the position


def rotary_where(test: Formula, *restated: str) -> Parts:
    """Rotary positions only in the layers that pass a test of the `restated` facts."""
    return ROTARY, Part(restate=lambda facts: {"rotates": bool(test(facts))}, restated=restated)
