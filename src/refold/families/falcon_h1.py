"""Falcon-H1: Mamba2 and attention side by side in every layer, and many multipliers."""

from dataclasses import replace

from refold.families.common import mamba
from refold.families.common.defaults import defaults
from refold.families.common.hf import LAYER, LLAMA_BIASES, InHf
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.config_map import Facts
from refold.model.mapping.table import under
from refold.model.part import Part, When
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.mamba import INNER, MAMBA2
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

_NORMED, _BEFORE_GATE = "mamba_rms_norm", "mamba_norm_before_gate"
_SINGLE = ("embedding", "lm_head", "key", "attention_in", "attention_out", "ssm_in", "ssm_out")
_MULTIPLIERS = {f"{name}_multiplier": 1.0 for name in _SINGLE}
_LISTS = {"mlp_multipliers": 2, "ssm_multipliers": 5}


def _by_role(facts: Facts) -> dict[str, float]:
    embed, head, key, attention_in, o, ssm_in, ssm_o = (facts[name] for name in _MULTIPLIERS)
    (gate, down), sections = (facts[name] for name in _LISTS)
    inward = zip(("ssm_gate", "ssm_x", "ssm_b", "ssm_c", "ssm_dt"), sections, strict=True)
    return (
        {"embed": embed, "head": head, "gate": gate, "down": down, "o": o, "ssm_o": ssm_o}
        | {"q": attention_in, "k": attention_in * key, "v": attention_in}
        | {role: ssm_in * factor for role, factor in inward}
    )


def _derived(facts: Config) -> Config:
    return {name: facts[name] or [1.0] * length for name, length in _LISTS.items()}


_GGUF = replace(
    mamba.GGUF_2,
    name="falcon-h1",
    rows={**mamba.GGUF_2.rows, "blk.{layer}.ffn_norm{|}": "mlp_norm"},
    implied={_BEFORE_GATE: False, INNER: lambda f: f["mamba_n_heads"] * f["mamba_d_head"]},
    folded=_by_role,
    kept=(*_MULTIPLIERS, *_LISTS),
)
_MIXERS = (MAMBA2, When(_NORMED, Part(facts=(_BEFORE_GATE,))), attention())

FALCON_H1 = Family(
    "falcon_h1",
    "FalconH1ForCausalLM",
    decoder(ATTN_NORM, _MIXERS, MLP_NORM, mlp()),
    defaults(vocab=128000, ff=14336, kv_heads=8, context=8192, rms_norm_eps=1e-5)
    | {**mamba.DEFAULTS_2, INNER: 1024, _NORMED: False, _BEFORE_GATE: True}
    | {**_MULTIPLIERS, **dict.fromkeys(_LISTS)},
    (InHf({**mamba.JAMBA_ROWS, **under(f"{LAYER}mamba.", mamba.MIXER_2)}), _GGUF),
    biases={**LLAMA_BIASES, **mamba.biases_2("mamba_proj_bias", "projectors_bias")},
    optional={"ssm_norm": _NORMED},
    derive=_derived,
)

FAMILIES = [FALCON_H1]
