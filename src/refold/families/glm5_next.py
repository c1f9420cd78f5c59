"""GLM-5-Next's language model: delta attention, indexed latent attention and hyper-connections."""

from dataclasses import replace

from refold.families import glm_moe_dsa
from refold.families.common import kda
from refold.families.common.defaults import defaults
from refold.families.common.gguf import BLOCK, InGguf, Limit
from refold.families.common.gguf_keys import Keys
from refold.families.common.hf import ATTENTION, FUSED_EXPERTS, LAYER, InHf
from refold.families.common.latent import GGUF_INDEXER, HF_INDEXER, INDEXER_KEYS, latent_sizes
from refold.families.common.mixtures import LISTED_DENSE, N_ROUTED, ROUTING_LIMITS, SIGMOID_ROUTING
from refold.families.common.sinkhorn import CONNECTION_KEYS, SWIGLU_LIMIT, clamp_keys
from refold.model.config import Config, lookup
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, computed, flag, whole
from refold.model.mapping.table import Rows, under
from refold.model.part import Part, Parts, When, every, of_kind, roles
from refold.model.parts.attention import latent_attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import MLP_KINDS, SIGMOID_MIXTURE, dense_where_listed
from refold.model.parts.hyper_connections import sinkhorn_connection
from refold.model.parts.indexer import indexer
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import full_every
from refold.model.parts.recurrent import KIMI_DELTA, LINEAR, recurs
from refold.model.traits import Trait

_BOUND, _TAIL = "linear_lower_bound", "index_kpool_always_select_tail"
_PREDICTING, _INDEXERS = "num_nextn_predict_layers", "indexer_types"


def _unrotated(part: Part) -> Part:
    """Return a part of latent attention without the section of a head that would rotate."""
    held = {name: pattern for name, pattern in part.roles.items() if name != "k_rope"}
    axes = {axis: size for axis, size in part.axes.items() if axis != "rope"}
    return replace(part, roles=held, axes=axes, derive=None)


_LATENT = tuple(_unrotated(part) for part in every(latent_attention(())) if "q" not in part.roles)
# The indexer scores pools of tokens, each a weighted mean of its keys.
_POOLS = Part(
    roles(Trait.FLOAT32, pool_gate="index_dim | hidden", pool_positions="place | index_dim"),
    {"hidden": "hidden_size", "index_dim": "index_head_dim", "place": "index_kpool"},
    (_TAIL,),
)
_INDEXER = (indexer(interleaved=False), _POOLS)
_MIXER: Parts = When(recurs, KIMI_DELTA, (_LATENT, When(of_kind("full", _INDEXERS), _INDEXER)))
_CONNECTIONS = (sinkhorn_connection("hc_attn"), sinkhorn_connection("hc_mlp"))


def _connections(template: str) -> Rows:
    return {
        template.replace("MODULE", module).replace("LEAF", leaf): f"hc_{name}_{role}"
        for module, name in (("attn", "attn"), ("ffn", "mlp"))
        for leaf, role in (("fn", "mix"), ("base", "base"), ("scale", "scale"))
    }


_POOL_ROWS = {"gate": "pool_gate", "ape": "pool_positions"}
_HF = InHf(
    {**kda.hf_rows("a_log"), **HF_INDEXER, **_connections(f"{LAYER}hc_MODULE_LEAF{{|}}")}
    | {f"{ATTENTION}indexer.index_kpool_compress_{n}{{|}}": role for n, role in _POOL_ROWS.items()}
    | {f"{ATTENTION}kv_a_proj_with_mqa.{{weight|bias}}": "kv_down"},
    older=(
        {**kda.rows_in_memory("a_log"), **FUSED_EXPERTS}
        | _connections(f"{LAYER}MODULE_hc.LEAF{{|}}"),
    ),
    only_wrapped=True,
)


_KEYS: Keys = {
    **kda.GGUF_KEYS,
    **SIGMOID_ROUTING,
    **LISTED_DENSE,
    **INDEXER_KEYS,
    "rope.dimension_count": whole("qk_rope_head_dim", 0),
    "kda.gate_lower_bound": ConfigKey(_BOUND, default=None),
    "attention.indexer.types": replace(glm_moe_dsa.KINDS_KEY, default=None),
    "attention.indexer.kpool": whole("index_kpool", required=True),
    "attention.indexer.kpool_select_tail": flag(_TAIL, True),
    "attention.layer_norm_epsilon": computed(1e-6, float),
    **CONNECTION_KEYS,
    **clamp_keys(lambda facts: facts["num_hidden_layers"] + facts[_PREDICTING]),
}
_GGUF = InGguf(
    "glm5-next",
    {**kda.gguf_rows("a_log", "1 | "), **GGUF_INDEXER, **_connections(f"{BLOCK}hc_MODULE_LEAF")}
    | under(f"{BLOCK}indexer_compressor_", _POOL_ROWS)
    | {f"{BLOCK}attn_kv_a_mqa.{{weight|bias}}": "kv_down"},
    _KEYS,
    kda.IMPLIED,
    older=(kda.gguf_rows("a_log"),),  # llama-quantize leaves out leading axes of length 1
    biases="",
    head="required",
    limits=(
        kda.EQUAL_HEADS,
        *ROUTING_LIMITS,
        Limit(lambda f: f["hc_mult"] != 4, "needs four residual streams, and these are not"),
        Limit(lambda f: f["index_kpool"] < 2, "needs pools of several tokens in its indexer"),
    ),
    predicts=True,
)


def _derived(facts: Config) -> Config:
    section = facts.get(kda.SECTION)
    is_safe = section is not None and section.get("safe_gate", True)
    bound = lookup(facts, f"{kda.SECTION}.gate_lower_bound", facts[_BOUND])
    return glm_moe_dsa.derived(facts) | {
        "layer_types": full_every(4, facts, LINEAR),
        _BOUND: -5.0 if bound is None and is_safe else bound,
    }


GLM5_NEXT = Family(
    "glm5_next_text",
    "Glm5NextTextModel",
    decoder(
        (_CONNECTIONS, ATTN_NORM, _MIXER, MLP_NORM, dense_where_listed(SIGMOID_MIXTURE)),
        prediction=(_PREDICTING, (ATTN_NORM, _LATENT, _INDEXER, MLP_NORM, SIGMOID_MIXTURE)),
    ),
    defaults(without="rope_theta rope_scaling", vocab=154880, ff=12288, layers=45, heads=64)
    | defaults(latent_sizes(q=1536, nope=256, rope=0, v=256), kv_heads=64, context=2**20)
    | defaults({}, expert_ff=2048, experts=288, top_k=8, n_shared_experts=1, norm_topk_prob=True)
    | {"routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 3}
    | {kda.HEADS: 64, kda.SIZE: 128, kda.KERNEL: 4, _BOUND: -5.0, "rms_norm_eps": 1e-5}
    | {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32, "index_kpool": 16}
    | {"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, SWIGLU_LIMIT: 10.0, _TAIL: True}
    | {"layer_types": None, MLP_KINDS: None, _INDEXERS: None, _PREDICTING: 0},
    (_HF, _GGUF),
    biases={"q_down kv_down o": "attention_bias", "index_k_norm": True},
    renamed={**kda.RENAMED, **N_ROUTED},
    derive=_derived,
)

FAMILIES = [GLM5_NEXT]
