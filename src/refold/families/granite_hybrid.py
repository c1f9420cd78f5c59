"""Granite 4: Mamba2 in most layers, and a shared MLP that may have experts beside it."""

from dataclasses import replace

from refold.families import granite_moe
from refold.families.bamba import is_bamba
from refold.families.common import mamba, multipliers
from refold.families.common.gguf import PAIRS, InGguf
from refold.families.common.gguf_keys import Keys
from refold.families.common.gguf_layers import attention_layers, has_one_size
from refold.families.common.hf import ATTENTION_BIAS, LAYER
from refold.model import part
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, Facts, whole
from refold.model.mapping.table import Table, join, under
from refold.model.part import Varying, When
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.mamba import HEADS, MAMBA2
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import ROTARY
from refold.model.parts.recurrent import LINEAR, recurs

_SHARED, _POSITIONS = "shared_intermediate_size", "position_embedding_type"
_EXPERTS = "num_local_experts"
# Without experts the shared MLP is the only one, under the same names.
_MLP: Table = {"input_linear.{weight|bias}": join("gate up"), "output_linear.{weight|bias}": "down"}
_ROWS = under(f"{LAYER}shared_mlp.", _MLP) | under(f"{LAYER}mamba.", mamba.MIXER_2)


def _rotates(facts: Facts) -> bool:
    return bool(facts[_POSITIONS] == "rope")


def _is_granite_3(facts: Config) -> bool:
    layers = range(facts["num_hidden_layers"])
    return _rotates(facts) and not any(recurs(facts | {part.LAYER: layer}) for layer in layers)


_WIDTH = replace(
    whole(_SHARED, required=True), decode=lambda n, _: {_SHARED: n, "intermediate_size": n}
)
_DENSE_KEYS: Keys = {**multipliers.GGUF_KEYS, "feed_forward_length": _WIDTH}
_KEYS: Keys = {
    **mamba.GGUF_2.keys,
    **attention_layers(lambda x, _: {"layer_types": ["attention" if a else "mamba" for a in x]}),
    "rope.scaling.finetuned": ConfigKey(
        _POSITIONS,
        bool,
        True,
        encode=_rotates,
        decode=lambda rotates, _: {_POSITIONS: "rope" if rotates else "nope"},
    ),
}


def _gguf(plain: str, keys: Keys, sparse: bool) -> tuple[InGguf, InGguf]:
    """Return the architecture of a model that Granite 3's code can run, and that of any other."""
    hybrid = replace(
        mamba.GGUF_2,
        name="granitehybrid",
        rows={**mamba.GGUF_2.rows, **PAIRS},
        keys={**keys, **_KEYS},
        implied={} if sparse else {_EXPERTS: 0, "num_experts_per_tok": 0},
        biases=f"{mamba.GGUF_2.biases} q k v o",
        limits=(*mamba.GGUF_2.limits, mamba.TWICE_AS_WIDE),
        claims=lambda k: (
            has_one_size(k) and not is_bamba(k) and bool(k.get("expert_count")) == sparse
        ),
        when=lambda facts: bool(facts[_EXPERTS]) == sparse,
    )
    borrowed = InGguf(
        plain,
        PAIRS,
        keys,
        biases="q k v o",
        borrowed=True,
        when=lambda facts: bool(facts[_EXPERTS]) == sparse and _is_granite_3(facts),
        kept=("layer_types", _POSITIONS, _SHARED, _EXPERTS, "num_experts_per_tok", HEADS),
    )
    return borrowed, hybrid


GRANITE_HYBRID = Family(
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    decoder(
        (ATTN_NORM, When(recurs, MAMBA2, attention(positions=When(_rotates, ROTARY))), MLP_NORM),
        When(
            _EXPERTS,
            (granite_moe.EXPERTS, granite_moe.SHARED_EXPERT),
            Varying(mlp(), {"intermediate_size": _SHARED}),
        ),
    ),
    {**granite_moe.GRANITE_MOE.defaults, **mamba.DEFAULTS_2}
    | {_SHARED: 1024, _POSITIONS: None, "layer_types": None},
    (
        replace(granite_moe.HF, rows={**granite_moe.HF.rows, **_ROWS}),
        *_gguf("granite", _DENSE_KEYS, sparse=False),
        *_gguf("granitemoe", granite_moe.MOE_KEYS, sparse=True),
    ),
    biases={**ATTENTION_BIAS, **mamba.biases_2("mamba_proj_bias")},
    derive=lambda f: {"layer_types": f["layer_types"] or [LINEAR] * f["num_hidden_layers"]},
)

FAMILIES = [GRANITE_HYBRID]
