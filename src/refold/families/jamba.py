"""Jamba: Mamba layers, with attention in one layer of a period and experts in one of another."""

from collections.abc import Collection
from dataclasses import replace

from refold.families.common import mamba
from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN
from refold.families.common.gguf_keys import EXPERT_COUNTS
from refold.families.common.gguf_layers import attention_layers, has_one_size
from refold.families.common.hf import LAYER, InHf, experts_under
from refold.families.common.mixtures import LOCAL_OR_NUM_EXPERTS
from refold.model import part
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.table import under
from refold.model.part import When
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import experts, mlp
from refold.model.parts.mamba import MAMBA, SELECTION_NORMS
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import FULL
from refold.model.parts.recurrent import LINEAR, recurs


def _is_due(kind: str, layer: int, facts: Config) -> bool:
    return bool(layer % facts[f"{kind}_layer_period"] == facts[f"{kind}_layer_offset"])


def _rhythm(kind: str, marked: list[bool]) -> Config:
    """Return the period and the offset that mark these layers."""
    first, second, *_ = [*(i for i, mark in enumerate(marked) if mark), len(marked), len(marked)]
    period = second - first if sum(marked) > 1 else len(marked) + (not any(marked))
    return {f"{kind}_layer_period": period, f"{kind}_layer_offset": first}


def _expert_layers(names: Collection[str]) -> Config:
    layers = range(sum(name.endswith(".ffn_norm.weight") for name in names))
    return _rhythm("expert", [f"blk.{layer}.ffn_gate_inp.weight" in names for layer in layers])


def _has_experts(facts: Config) -> bool:
    return _is_due("expert", facts[part.LAYER], facts) and facts["num_local_experts"] > 1


def _layer_types(facts: Config) -> Config:
    layers = range(facts["num_hidden_layers"])
    return {"layer_types": [FULL if _is_due("attn", i, facts) else LINEAR for i in layers]}


_ROWS = {**mamba.JAMBA_ROWS, **under(f"{LAYER}mamba.", mamba.MIXER)}
_HF = InHf(_ROWS | {f"{LAYER}feed_forward.router": "router"}, experts_under("feed_forward"))
_GGUF = replace(
    mamba.GGUF,
    name="jamba",
    keys={**mamba.GGUF.keys, **EXPERT_COUNTS, **attention_layers(lambda x, _: _rhythm("attn", x))},
    limits=(*mamba.GGUF.limits, HEADS_FILL_HIDDEN),
    claims=has_one_size,
    shown=_expert_layers,
)

JAMBA = Family(
    "jamba",
    "JambaForCausalLM",
    decoder(
        (ATTN_NORM, When(recurs, (MAMBA, SELECTION_NORMS), attention(positions=()))),
        (MLP_NORM, When(_has_experts, experts(norm_topk_prob=False), mlp())),
    ),
    defaults(without="rope_theta rope_scaling", vocab=65536, ff=14336, kv_heads=8, context=262144)
    | defaults(mamba.DEFAULTS, experts=16, top_k=2, expert_layer_period=2, expert_layer_offset=1)
    | {"attn_layer_period": 8, "attn_layer_offset": 4, "layer_types": None},
    (_HF, _GGUF),
    biases=mamba.biases("mamba_proj_bias"),
    renamed=LOCAL_OR_NUM_EXPERTS,
    derive=_layer_types,
)

FAMILIES = [JAMBA]
