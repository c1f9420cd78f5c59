"""Kimi Linear: delta attention in most layers, and latent attention with no positions."""

from refold.families.common import kda
from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf, Limit
from refold.families.common.hf import FUSED_EXPERTS, LAYER, MLP, InHf, experts_under
from refold.families.common.latent import JOINED_KV, LATENT_BIASES, latent_sizes
from refold.families.common.mixtures import (
    LISTED_DENSE,
    ROUTING_LIMITS,
    SIGMOID_ROUTING,
    projections,
)
from refold.model.config import Config, lookup
from refold.model.family import Family
from refold.model.mapping.table import Rows, shaped
from refold.model.part import When
from refold.model.parts.attention import latent_attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import (
    MLP_KINDS,
    SIGMOID_MIXTURE,
    dense_where_listed,
    mlp_kinds,
)
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import FULL
from refold.model.parts.recurrent import KIMI_DELTA, LINEAR, recurs

_A_LOG, _MOE = shaped("a_log", "1 | 1 | ... | 1"), f"{LAYER}block_sparse_moe."


def _mixture(module: str) -> Rows:
    router = {"gate": "router", "gate.e_score_correction_bias{|}": "selection_bias"}
    shared = projections(f"{module}shared_experts.", "shared_")
    return {module + name: role for name, role in router.items()} | shared


def _derived(facts: Config) -> Config:
    layers = range(facts["num_hidden_layers"])
    listed = lookup(facts, f"{kda.SECTION}.full_attn_layers")
    attending = [layer + 1 for layer in layers[4::4]] if listed is None else listed
    kinds = facts["layer_types"] or [FULL if i + 1 in attending else LINEAR for i in layers]
    return {"layer_types": kinds, **mlp_kinds(facts, facts["first_k_dense_replace"])}


_HF = InHf(
    kda.hf_rows(_A_LOG) | _mixture(_MOE),
    experts_under("block_sparse_moe", "w1 w3 w2"),
    older=(
        projections(_MOE),  # transformers saves the dense MLP there too
        {**kda.rows_in_memory(_A_LOG), **_mixture(MLP), **FUSED_EXPERTS},
    ),
)
_WHOLE_QUERY = Limit(lambda f: f["q_lora_rank"], "has no low-rank query, and this model has one")
_GGUF = InGguf(
    "kimi-linear",
    kda.gguf_rows(shaped("a_log", "... | 1")),
    {**kda.GGUF_KEYS, **SIGMOID_ROUTING, **LISTED_DENSE, "expert_weights_norm": None},
    {**kda.IMPLIED, "norm_topk_prob": True, "moe_router_activation_func": "sigmoid"},
    # llama.cpp's converter writes leading axes of length 1, which llama-quantize leaves out.
    older=(kda.gguf_rows(_A_LOG, "1 | "), JOINED_KV),
    biases="",
    head="required",
    limits=(kda.EQUAL_HEADS, _WHOLE_QUERY, *ROUTING_LIMITS),
)

KIMI_LINEAR = Family(
    "kimi_linear",
    "KimiLinearForCausalLM",
    decoder(
        (ATTN_NORM, When(recurs, KIMI_DELTA, latent_attention(positions=()))),
        (MLP_NORM, dense_where_listed(SIGMOID_MIXTURE)),
    ),
    defaults(without="rope_theta rope_scaling", vocab=163840, hidden=2304, ff=9216, layers=27)
    | defaults(latent_sizes(q=0), kv_heads=32, context=2**20, rms_norm_eps=1e-5, q_lora_rank=None)
    | defaults({}, expert_ff=1024, experts=256, top_k=8, n_shared_experts=1, norm_topk_prob=True)
    | {"routed_scaling_factor": 2.446, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {kda.HEADS: 32, kda.SIZE: 128, kda.KERNEL: 4, "layer_types": None, MLP_KINDS: None},
    (_HF, _GGUF),
    biases=LATENT_BIASES,
    renamed={**kda.RENAMED, "model_max_length": "max_position_embeddings"}
    | {"moe_renormalize": "norm_topk_prob", "num_expert_group": "n_group"}
    | {"num_experts": "num_local_experts", "num_experts_per_token": "num_experts_per_tok"}
    | {"num_shared_experts": "n_shared_experts"},
    derive=_derived,
    foreign=("attn_res_block_size", "routed_expert_hidden_size"),  # Kimi K3 has this `model_type`
)

FAMILIES = [KIMI_LINEAR]
