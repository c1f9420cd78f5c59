"""MiniMax-M3's language model: a mixture whose attention picks blocks of tokens by an indexer."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import BLOCK, InGguf
from refold.families.common.gguf_keys import Keys
from refold.families.common.hf import ATTENTION, FUSED_EXPERTS, LAYER, MLP, InHf, experts_under
from refold.families.common.latent import INDEXER_KEYS
from refold.families.common.mixtures import LISTED_DENSE, PLAIN_SIGMOID_ROUTING, projections
from refold.families.common.multimodal import OUTSIDE, Multimodal
from refold.model.config import Config, lookup
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey, Facts, whole
from refold.model.mapping.table import Rows, join, under
from refold.model.part import Part, When, of_kind, roles
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import MLP_KINDS, SIGMOID_EXPERTS, mlp, shared_expert
from refold.model.parts.norms import ATTN_NORM, MLP_NORM, rms_norms
from refold.model.parts.positions import FULL
from refold.model.traits import Trait

_INDEXED, _SECTION = "indexed_attention", "sparse_attention_config"
_DENSE, _SHARED, _SIZE = "dense_intermediate_size", "shared_intermediate_size", "intermediate_size"
_INDEXER = Part(
    roles(Trait.FLOAT32, index_q="index_head index_dim | hidden", index_k="index_dim | hidden")
    | roles(Trait.NORM, index_q_norm="index_dim", index_k_norm="index_dim"),
    {"hidden": "hidden_size", "index_head": "index_n_heads", "index_dim": "index_head_dim"},
    ("index_block_size", "index_topk_blocks", "index_local_blocks"),
)
_TOWER = decoder(
    (ATTN_NORM, attention(qk_norm="shared"), When(of_kind(_INDEXED), _INDEXER), MLP_NORM),
    When(of_kind("sparse", MLP_KINDS), (SIGMOID_EXPERTS, shared_expert(_SHARED)), mlp(_DENSE)),
    norms=rms_norms(offset=1.0),
)


def _derived(facts: Config) -> Config:
    """The release flags the layers. The class has one activation, whatever the config names."""
    layers = facts["num_hidden_layers"]
    indexed = lookup(facts, f"{_SECTION}.sparse_attention_freq") or [0] * layers
    sparse = facts.get("moe_layer_freq") or [1] * layers
    return {
        "layer_types": facts["layer_types"] or [_INDEXED if flag else FULL for flag in indexed],
        MLP_KINDS: facts[MLP_KINDS] or ["sparse" if flag else "dense" for flag in sparse],
        "hidden_act": "silu",
    }


def _indexer(prefix: str) -> Rows:
    projecting: Rows = {f"{prefix}{name}_proj": f"index_{name}" for name in "qk"}
    return projecting | {f"{prefix}{name}_norm": f"index_{name}_norm" for name in "qk"}


_MIXTURE = f"{LAYER}block_sparse_moe."
_RELEASED = {
    **experts_under("block_sparse_moe", "w1 w3 w2")["split"],
    **under(_MIXTURE, {"gate": "router", "e_score_correction_bias{|}": "selection_bias"}),
    **projections(f"{_MIXTURE}shared_experts.", "shared_"),
    **_indexer(f"{ATTENTION}index_"),
}
_IN_MEMORY = {
    **FUSED_EXPERTS,
    f"{MLP}gate_up_proj": join("gate up"),
    f"{MLP}shared_experts.gate_up_proj": join("shared_gate shared_up"),
    **_indexer(f"{ATTENTION}indexer."),
}


def _layer_types(flags: list[bool] | None, facts: Facts) -> Config:
    flags = flags or [kind == "sparse" for kind in facts[MLP_KINDS]]
    return {"layer_types": [_INDEXED if flag else FULL for flag in flags]}


_KEYS: Keys = {
    **PLAIN_SIGMOID_ROUTING,
    **LISTED_DENSE,
    **INDEXER_KEYS,
    "feed_forward_length": whole(_DENSE, required=True),
    "expert_feed_forward_length": whole(_SIZE, required=True),
    "expert_shared_count": ConfigKey(
        _SHARED,
        int,
        required=True,
        encode=lambda f: f[_SHARED] // f[_SIZE] or 1,
        decode=lambda count, f: {_SHARED: count * f[_SIZE]},
    ),
    "attention.indexer.top_k": whole("index_topk_blocks", required=True),
    "attention.indexer.block_size": whole("index_block_size", required=True),
    "attention.indexer.local_blocks": whole("index_local_blocks"),
    "attention.indexer.types": ConfigKey(
        "layer_types",
        list,
        None,
        encode=lambda facts: [kind == _INDEXED for kind in facts["layer_types"]],
        decode=_layer_types,
    ),
}

MINIMAX_M3 = Family(
    "minimax_m3_vl_text",
    "MiniMaxM3VLForCausalLM",
    _TOWER,
    defaults(vocab=200064, hidden=6144, ff=3072, layers=60, heads=64, kv_heads=4, head_dim=128)
    | defaults({_DENSE: 12288, _SHARED: 3072}, context=2**19, experts=128, top_k=4, rope_theta=5e6)
    | {"routed_scaling_factor": 2.0, "swiglu_alpha": 1.702, "swiglu_limit": 7.0}
    | {"index_n_heads": 4, "index_head_dim": 128, "index_block_size": 128, "index_topk_blocks": 16}
    | {"index_local_blocks": 1, "partial_rotary_factor": 1.0, "layer_types": None, MLP_KINDS: None},
    (
        InHf(experts={"split": _RELEASED, "fused": _IN_MEMORY}, bare_form="fused"),
        InGguf("minimax-m3", _indexer(f"{BLOCK}indexer."), _KEYS, head="required"),
    ),
    aliases={
        f"{_SECTION}.sparse_num_index_heads": "index_n_heads",
        f"{_SECTION}.sparse_index_dim": "index_head_dim",
        f"{_SECTION}.sparse_block_size": "index_block_size",
        f"{_SECTION}.sparse_topk_blocks": "index_topk_blocks",
        f"{_SECTION}.sparse_local_block": "index_local_blocks",
    },
    derive=_derived,
)

FAMILIES = [MINIMAX_M3]
WRAPPERS = [
    Multimodal("minimax_m3_vl", "MiniMaxM3SparseForConditionalGeneration", MINIMAX_M3.name, OUTSIDE)
]
