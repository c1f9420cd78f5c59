"""Falcon: a parallel block with one norm or two. Falcon-RW has ALiBi and an ordinary block."""

from collections.abc import Collection

from refold.families.common.defaults import defaults
from refold.families.common.gguf import FUSED_QKV, InGguf
from refold.families.common.gguf_limits import ANY_GELU
from refold.families.common.hf import InHf
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, Facts
from refold.model.mapping.table import Table, join
from refold.model.part import When
from refold.model.parts.attention import attention
from refold.model.parts.decoder import PARALLEL, decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, LAYER_NORMS, MLP_NORM, norm
from refold.model.parts.positions import ALIBI, ROTARY

_NEW, _NORMS, _GROUPS = "new_decoder_architecture", "num_ln_in_parallel_attn", "num_key_value_heads"
HF_ROWS: Table = {
    "transformer.word_embeddings": "embed",
    "transformer.h.{layer}.input_layernorm": "attn_norm",
    "transformer.h.{layer}.ln_attn": "attn_side_norm",
    "transformer.h.{layer}.ln_mlp": "mlp_side_norm",
    "transformer.h.{layer}.self_attention.query_key_value": join("q k v", per="group"),
    "transformer.h.{layer}.self_attention.dense": "o",
    "transformer.h.{layer}.post_attention_layernorm": "mlp_norm",
    "transformer.h.{layer}.mlp.dense_h_to_4h": "up",
    "transformer.h.{layer}.mlp.dense_4h_to_h": "down",
    "transformer.ln_f": "final_norm",
}
_GGUF_ROWS: Table = {
    "blk.{layer}.attn_norm.{weight|bias}": "mlp_side_norm",  # the name of a layer's only norm too
    "blk.{layer}.attn_norm_2": "attn_side_norm",
}


def _derived(facts: Config) -> Config:
    groups, single = facts["num_kv_heads"], facts["multi_query"]
    grouped = groups if facts[_NEW] else 1 if single else None
    return {
        **dict.fromkeys((_GROUPS, "num_kv_heads"), grouped or facts["num_attention_heads"]),
        _NORMS: facts[_NORMS] or (2 if facts[_NEW] else 1),
        "intermediate_size": facts["intermediate_size"] or 4 * facts["hidden_size"],
    }


def _grouping(groups: int, facts: Facts) -> Config:
    groups = groups or facts["num_attention_heads"]
    return {"num_kv_heads": groups, _NEW: groups > 1}


def _shown(names: Collection[str]) -> Facts:
    return {_NEW: True, _NORMS: 2} if "blk.0.attn_norm_2.weight" in names else {_NORMS: 1}


_PARALLEL_NORMS = When(
    lambda facts: facts[_NORMS] == 2, (norm("attn_side_norm"), norm("mlp_side_norm")), ATTN_NORM
)
_LAYER = (
    When("parallel_attn", (_PARALLEL_NORMS, PARALLEL), (ATTN_NORM, MLP_NORM)),
    attention(positions=When("alibi", ALIBI, ROTARY)),
    mlp(gated=False),
)
_GGUF = InGguf(
    "falcon",
    {**FUSED_QKV, **_GGUF_ROWS},
    {"attention.head_count_kv": ConfigKey(_GROUPS, int, 0, decode=_grouping)},
    biases="",
    limits=(ANY_GELU,),
    pre_tokenizer="falcon",
    shown=_shown,
    kept=("hidden_act",),
)

FALCON = Family(
    "falcon",
    "FalconForCausalLM",
    decoder(_LAYER, norms=LAYER_NORMS),
    defaults(without="rms_norm_eps", vocab=65024, hidden=4544, ff=None, heads=71, tied=True)
    | {"hidden_act": "gelu", "layer_norm_eps": 1e-5, "alibi": False, "parallel_attn": True}
    | {"multi_query": True, "num_kv_heads": None, _NEW: False, _NORMS: None},
    (InHf(HF_ROWS), _GGUF),
    biases={
        "attn_norm mlp_norm attn_side_norm mlp_side_norm final_norm": True,
        "q k v o up down": "bias",
    },
    renamed={
        "layer_norm_epsilon": "layer_norm_eps",
        "ffn_hidden_size": "intermediate_size",
        "activation": "hidden_act",
    },
    aliases={"n_embed": "hidden_size"},
    derive=_derived,
)

FAMILIES = [FALCON]
