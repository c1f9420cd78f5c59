"""Rope scaling: linear and YaRN are keys; the other kinds are tensors of divisors."""

import math
from typing import Any

import numpy as np

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.containers.gguf.keys import Section
from refold.model.config import Config, rope_type
from refold.model.family import Family
from refold.model.model import Model
from refold.model.parts.positions import rotary_fraction
from refold.spellings.gguf.architectures import Architecture
from refold.tensors.codec import F32
from refold.tensors.index import Array
from refold.tensors.leaves import InMemory
from refold.tensors.tensor import Tensors

FREQUENCIES = "rope_freqs.weight"
LONG_AND_SHORT = {
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}
TENSORS = (FREQUENCIES, *LONG_AND_SHORT)
PREFIX = "rope.scaling."

_ORIGINAL = "original_max_position_embeddings"
_KEYS = {
    "linear": {"factor": "factor"},
    "yarn": {
        "factor": "factor",
        "original_context_length": _ORIGINAL,
        "yarn_beta_fast": "beta_fast",
        "yarn_beta_slow": "beta_slow",
    },
}
_TRUNCATE = "yarn_truncate"  # llama.cpp's converter writes it, and no loader reads it
_PROPORTIONAL = "proportional"
_IN_TENSORS = ("llama3", "longrope", _PROPORTIONAL)
_STOPPED = 1e30  # the divisor of a frequency that does not turn
_YARN_AS_RUN = {"beta_fast": 32, "beta_slow": 1}  # whatever the file says
_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: 8192}


def rotated_share(architecture: Architecture) -> float:
    """Return the share of `rope.dimension_count` that an architecture's divisors apply to."""
    share = architecture.spelling.assumes.get("partial_rotary_factor")
    return share if isinstance(share, float) else 1.0


def find_divisors(architecture: Architecture, tensors: Tensors) -> Tensors:
    """Return a file's tensors that state a scaling, and are not weights that the model learned."""
    stating = (name for name in TENSORS if name.removesuffix(".weight") not in architecture.table)
    return {name: tensors[name] for name in stating if name in tensors}


def _reads_betas(architecture: Architecture) -> bool:
    return f"{PREFIX}yarn_beta_fast" in architecture.spelling.keys


def needs_divisors(architecture: Architecture, model: Model) -> bool:
    """Return whether a model's scaling goes into tensors, as a YaRN that no key states does."""
    scaling = model.maths.get("rope_scaling")
    if rope_type(scaling) != "yarn" or not isinstance(scaling, dict):
        return rope_type(scaling) in _IN_TENSORS
    fixed = {"truncate": True} | ({} if _reads_betas(architecture) else _YARN_AS_RUN)
    unusual = any(scaling[fact] != value for fact, value in fixed.items())
    has_tensor = (
        "llama3" in architecture.spelling.rope_scalings and rotated_share(architecture) == 1
    )
    return unusual and has_tensor and not scaling.get("mscale_all_dim")


def write_scaling(architecture: Architecture, model: Model) -> tuple[Document, Tensors]:
    """Return the keys after `PREFIX`, and the tensors."""
    facts, kind = model.facts, rope_type(model.maths.get("rope_scaling"))
    scaling = facts.get("rope_scaling") or {}
    if kind in ("default", "dynamic"):  # the same, up to the trained context
        return {}, {}
    if kind not in (*_KEYS, *architecture.spelling.rope_scalings):
        raise RefoldError(
            f"llama.cpp has no {kind:.40} rope scaling for its {architecture.name} architecture."
        )
    pairs = architecture.config.rows["rope.dimension_count"].value(facts) // 2
    try:
        if kind == "yarn" and needs_divisors(architecture, model):
            yarn = model.maths["rope_scaling"]
            gain = yarn.get("attention_factor") or _yarn_attention(yarn["factor"])
            divisors = _yarn_divisors(yarn, facts["rope_theta"], pairs)
            return {"attn_factor": gain}, {FREQUENCIES: InMemory(divisors)}
        if kind in _KEYS:
            return _plain_keys(kind, scaling, _reads_betas(architecture)), {}
        if kind == "llama3":
            divisors, used = np.ones(pairs, np.float32), int(pairs * rotated_share(architecture))
            divisors[:used] = _llama_3_divisors(_LLAMA_3 | scaling, facts["rope_theta"], used)
            return {}, {FREQUENCIES: InMemory(divisors)}
        if kind == _PROPORTIONAL:
            return {}, {FREQUENCIES: InMemory(_proportional_divisors(scaling, pairs))}
        return _long_rope(architecture, facts, pairs)
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise RefoldError(
            f"The config's {kind} rope_scaling is incomplete or wrong ({error}). "
            "Correct it, or use --set rope_scaling.KEY=VALUE."
        ) from error


def _plain_keys(kind: str, scaling: Config, betas: bool) -> Document:
    """Return the keys of linear scaling or YaRN, without betas that llama.cpp would ignore."""
    obeyed = {fact: v for fact, v in scaling.items() if betas or _YARN_AS_RUN.get(fact, v) == v}
    keys = {"type": kind, **{key: obeyed.get(fact) for key, fact in _KEYS[kind].items()}}
    if kind == "yarn" and scaling.get("attention_factor"):
        keys["attn_factor"] = scaling["attention_factor"] / _yarn_attention(scaling["factor"])
    if kind == "yarn" and scaling.get("truncate") is False:
        keys[_TRUNCATE] = False
    return keys


def _yarn_divisors(yarn: Config, theta: float, pairs: int) -> Array:
    """Return what YaRN divides each frequency by: 1 for the fast, its factor for the slow."""

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(yarn[_ORIGINAL] / (times * 2 * math.pi)) / math.log(theta)

    low, high = pair_that_turns(yarn["beta_fast"]), pair_that_turns(yarn["beta_slow"])
    if yarn["truncate"]:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - low) / (high - low or 1e-3), 0, 1)
    return np.asarray(1 / (slowed / yarn["factor"] + 1 - slowed), np.float32)


def _yarn_attention(factor: float) -> float:
    """Return what llama.cpp multiplies its `attn_factor` by."""
    return 1 + 0.1 * math.log(factor)


def _long_rope(architecture: Architecture, facts: Config, pairs: int) -> tuple[Document, Tensors]:
    scaling = facts["rope_scaling"]
    original = facts.get(_ORIGINAL) or scaling.get(_ORIGINAL) or facts["max_position_embeddings"]
    stretch = scaling.get("factor") or facts["max_position_embeddings"] / original
    keys = {
        # llama.cpp's Phi-3 looks for the tensors whatever the type, and older builds know none.
        "type": None
        if f"{PREFIX}original_context_length" in architecture.spelling.keys
        else "longrope",
        "original_context_length": original,
        "attn_factor": scaling.get("attention_factor") or _attention_factor(stretch, original),
    }
    return keys, {
        name: InMemory(np.array(scaling[fact], np.float32).reshape(pairs))
        for name, fact in LONG_AND_SHORT.items()
    }


def _attention_factor(stretch: float, original: int) -> float:
    return math.sqrt(1 + math.log(stretch) / math.log(original)) if stretch > 1 < original else 1.0


def _proportional_divisors(scaling: Config, pairs: int) -> Array:
    turning = np.arange(pairs) < int(scaling.get("partial_rotary_factor", 1) * pairs)
    return np.where(turning, scaling.get("factor", 1), _STOPPED).astype(np.float32)


def _llama_3_divisors(scaling: Config, theta: float, pairs: int) -> Array:
    """Return them in float32 and in torch's order, where x / tensor multiplies by a reciprocal."""
    single, original = np.float32, scaling[_ORIGINAL]
    factor, low, high = (float(scaling[f"{k}factor"]) for k in ("", "low_freq_", "high_freq_"))
    exponents = np.arange(pairs, dtype=single) / single(pairs)
    with np.errstate(all="ignore"):
        frequencies = 1 / (float(single(theta)) ** exponents.astype(np.float64)).astype(single)
        wavelengths = 1 / frequencies * single(2 * math.pi)
        smooth = (1 / wavelengths * single(original) - single(low)) / single(high - low)
        between = 1 / ((1 - smooth) / single(factor) + smooth)
    outside = [wavelengths < original / high, wavelengths > original / low]
    return np.select(outside, [single(1), single(factor)], between)


def read_scaling(
    family: Family, section: Section, divisors: dict[str, Array], stated: Config
) -> Config | None:
    """Return `rope_scaling`, given the other facts and the values of the rope tensors."""
    context = stated.get("max_position_embeddings") or 1
    if FREQUENCIES in divisors and rope_type(family.defaults["rope_scaling"]) == _PROPORTIONAL:
        return _from_stopped_frequencies(divisors[FREQUENCIES])
    if FREQUENCIES in divisors:
        gain = section.number(f"{PREFIX}attn_factor", 1.0)
        return _from_frequencies(divisors[FREQUENCIES], gain, stated["rope_theta"], context)
    if divisors:
        original = section.number(f"{PREFIX}original_context_length") or context
        scaling = {fact: _decimals(divisors[name]) for name, fact in LONG_AND_SHORT.items()}
        attention = section.number(f"{PREFIX}attn_factor", 1.0)
        usual = _attention_factor(context / original, original)
        unusual = not math.isclose(attention, usual, rel_tol=1e-6)
        own: Config = {} if _ORIGINAL in stated else {_ORIGINAL: original}
        own |= {"attention_factor": attention} if unusual else {}
        return {"rope_type": "longrope", **scaling, **own}
    kind = section.get(f"{PREFIX}type", "linear")
    factor = section.number(f"{PREFIX}factor") or section.number("rope.scale_linear")
    if kind in ("none", "longrope") or not factor or (kind, factor) == ("linear", 1):
        return None
    if kind not in ("linear", "yarn"):
        raise RefoldError(f"The GGUF has the rope scaling {kind!r:.40}, which refold cannot read.")
    truncates = section.get(PREFIX + _TRUNCATE, None)
    usual_scaling = family.defaults["rope_scaling"]
    found = {fact: section.number(PREFIX + key) for key, fact in _KEYS[kind].items()}
    if kind == "yarn":  # llama.cpp's converter writes the second key, which llama.cpp ignores
        attention = section.number(f"{PREFIX}attn_factor", 0) * _yarn_attention(factor)
        found["attention_factor"] = attention or section.number(f"{PREFIX}yarn_attn_factor")
    return {
        **(usual_scaling if rope_type(usual_scaling) == kind else {}),
        **{fact: value for fact, value in found.items() if value},
        **({"truncate": truncates} if isinstance(truncates, bool) else {}),
        "rope_type": kind,
        "factor": float(factor),
    }


def keys_read(scaling: Config | None) -> set[str]:
    """Return the keys that went into this result of `read_scaling`, or that llama.cpp ignores."""
    ignored = ("finetuned", "yarn_attn_factor", "yarn_ext_factor", _TRUNCATE)
    own = ("attn_factor",) if rope_type(scaling) in ("yarn", "longrope") else ()
    return {
        "rope.scale_linear",
        *(PREFIX + key for key in ("type", *_KEYS["yarn"], *ignored, *own)),
    }


def _from_frequencies(divisors: Array, gain: float, theta: float, context: int) -> Config:
    """Return Llama 3's scaling if it gives these divisors, or else LongRoPE, which states any."""
    scaling: Config = {"rope_type": "llama3", "factor": max(_decimals(divisors)), **_LLAMA_3}
    if gain == 1 and np.allclose(
        _llama_3_divisors(scaling, theta, len(divisors)), divisors, rtol=1e-5, atol=0
    ):
        return scaling
    listed = dict.fromkeys(LONG_AND_SHORT.values(), _decimals(divisors))
    fixed = {"factor": 1.0, "attention_factor": float(gain), _ORIGINAL: context}
    return {"rope_type": "longrope", **listed, **fixed}


def _from_stopped_frequencies(divisors: Array) -> Config:
    turning, [factor] = int(np.sum(divisors < _STOPPED / 2)), _decimals(divisors[:1])
    scaling: Config = {"rope_type": _PROPORTIONAL} | ({"factor": factor} if factor != 1 else {})
    scaling["partial_rotary_factor"] = rotary_fraction(turning, len(divisors))
    if not np.array_equal(_proportional_divisors(scaling, len(divisors)), divisors):
        raise RefoldError(f"{FREQUENCIES}: no proportional rope scaling gives these values.")
    return scaling


def _decimals(values: Array) -> list[Any]:
    return [float(str(value)) for value in values]


def read_divisors(tensors: Tensors, pairs: int, reads_values: bool) -> dict[str, Array]:
    """Return the values of the rope tensors, or ones where values may not be read."""
    if not any(name in tensors for name in TENSORS):
        return {}
    divisors = {}
    for name in [FREQUENCIES] if FREQUENCIES in tensors else LONG_AND_SHORT:
        if name not in tensors or tensors[name].shape != (pairs,) or not 0 < pairs <= 2**15:
            raise RefoldError(f"The GGUF should have a {name} of {pairs} values, and has not.")
        values = tensors[name].array(F32.dtype) if reads_values else np.ones(pairs, np.float32)
        if not np.all((values > 0) & np.isfinite(values)):
            raise RefoldError(f"{name}: damaged. It holds a value that is not a positive number.")
        divisors[name] = values
    return divisors
