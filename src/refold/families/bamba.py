"""Bamba: Mamba2 layers, and a few with attention that rotates half of each head."""

from dataclasses import replace

from refold.containers.documents import Document
from refold.families.common import mamba
from refold.families.common.defaults import defaults
from refold.families.common.gguf import PAIRS, Limit
from refold.families.common.gguf_layers import attention_layers, has_one_size
from refold.families.common.hf import LAYER, LLAMA_BIASES, InHf
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.config_map import computed
from refold.model.mapping.table import under
from refold.model.part import Part, When, roles
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.mamba import MAMBA2
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import FULL
from refold.model.parts.recurrent import LINEAR, recurs

_INDICES, _FRACTION = "attn_layer_indices", "partial_rotary_factor"
# Pairs lie within the first section of a head. The order of the second does not matter, so long
# as queries and keys share it.
_SECTIONS = Part(
    roles(q="group* head* section half freq | hidden", k="group* section half freq | hidden"),
    {
        "hidden": "hidden_size",
        "group": "num_key_value_heads",
        "section": 2,
        "half": 2,
        "head": lambda f: f["num_attention_heads"] // f["num_key_value_heads"],
        "freq": lambda facts: facts["head_dim"] // 4,
    },
)


def is_bamba(keys: Document) -> bool:
    """Granite 4 shares the architecture, and rotates whole heads or nothing."""
    rotated, heads = keys.get("rope.dimension_count"), keys.get("attention.head_count")
    if not (isinstance(rotated, int) and isinstance(heads, int)):
        return False
    halved = 2 * rotated * heads == keys.get("embedding_length")
    return halved and not keys.get("expert_count") and keys.get("rope.scaling.finetuned", True)


def _layer_types(facts: Config) -> Config:
    attending, layers = facts[_INDICES] or (), range(facts["num_hidden_layers"])
    return {"layer_types": [FULL if layer in attending else LINEAR for layer in layers]}


_KEYS = attention_layers(lambda marks, _: {_INDICES: [i for i, mark in enumerate(marks) if mark]})
_HALF = Limit(lambda f: f[_FRACTION] != 0.5, "is written only for a Bamba that rotates half a head")
_GGUF = replace(
    mamba.GGUF_2,
    name="granitehybrid",
    rows={**mamba.GGUF_2.rows, **PAIRS},
    keys={**mamba.GGUF_2.keys, **_KEYS, "rope.scaling.finetuned": computed(True, bool)},
    biases=f"{mamba.GGUF_2.biases} q k v o gate up down",
    limits=(*mamba.GGUF_2.limits, mamba.TWICE_AS_WIDE, _HALF),
    claims=lambda keys: has_one_size(keys) and is_bamba(keys),
)

BAMBA = Family(
    "bamba",
    "BambaForCausalLM",
    decoder(ATTN_NORM, When(recurs, MAMBA2, (attention(), _SECTIONS)), MLP_NORM, mlp()),
    defaults(vocab=128000, ff=14336, kv_heads=8, context=262144, rms_norm_eps=1e-5)
    | {**mamba.DEFAULTS_2, _FRACTION: 0.5, _INDICES: None, "layer_types": None},
    (InHf({**mamba.JAMBA_ROWS, **under(f"{LAYER}mamba.", mamba.MIXER_2)}), _GGUF),
    biases={**LLAMA_BIASES, **mamba.biases_2("mamba_proj_bias")},
    derive=_layer_types,
)

FAMILIES = [BAMBA]
