"""Tencent's Hy3: norms on q and k, and sigmoid routing with a selection bias."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.hf import LAYER, LLAMA_BIASES, MLP, InHf
from refold.families.common.mixtures import (
    NUM_EXPERTS,
    PLAIN_SIGMOID_ROUTING,
    SHARED_SIZE,
    dense_layers_shown,
    projections,
)
from refold.model.family import Family
from refold.model.mapping.config_map import ConfigKey
from refold.model.mapping.table import under
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import (
    MLP_KINDS,
    SIGMOID_MIXTURE,
    dense_where_listed,
    mlp_kinds,
)
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

_SHARED, _SIZE, _PREDICTION = (
    "n_shared_experts",
    "moe_intermediate_size",
    "num_nextn_predict_layers",
)
_BLOCK = (ATTN_NORM, attention(qk_norm="shared"), MLP_NORM)
_RELEASED = {"router.gate": "router", "expert_bias{|}": "selection_bias"}
_IN_MEMORY = {"gate": "router", "e_score_correction_bias{|}": "selection_bias"}
_HF = InHf(
    under(MLP, {**_RELEASED, **projections("shared_mlp.", "shared_")})
    | {f"{LAYER}final_layernorm": "next_final_norm"},
    older=(under(MLP, {**_IN_MEMORY, **projections("shared_experts.", "shared_")}),),
)
_SHARED_KEY = ConfigKey(
    _SHARED,
    int,
    0,
    encode=lambda f: f[_SHARED] * f[_SIZE],
    decode=lambda size, f: {_SHARED: size // f[_SIZE] or 1},
)
_GGUF = InGguf(
    "hy_v3",
    {"blk.{layer}.exp_probs_b{|}": "selection_bias"},
    {**PLAIN_SIGMOID_ROUTING, SHARED_SIZE: _SHARED_KEY},
    shown=dense_layers_shown,
    predicts=True,
)

HY_V3 = Family(
    "hy_v3",
    "HYV3ForCausalLM",
    decoder(
        _BLOCK,
        dense_where_listed(SIGMOID_MIXTURE),
        prediction=(_PREDICTION, (_BLOCK, SIGMOID_MIXTURE)),
    ),
    defaults(vocab=120832, ff=13312, layers=80, heads=64, kv_heads=8, head_dim=128, context=131072)
    | defaults({}, expert_ff=1536, experts=192, top_k=8, rms_norm_eps=1e-5, rope_theta=11158840.0)
    | {_SHARED: 1, "routed_scaling_factor": 2.826, MLP_KINDS: None, _PREDICTION: 0},
    (_HF, _GGUF),
    biases={**LLAMA_BIASES, "shared_gate shared_up shared_down": "mlp_bias"},
    renamed={**NUM_EXPERTS, "num_shared_experts": _SHARED}
    | {"router_scaling_factor": "routed_scaling_factor"},
    derive=lambda facts: mlp_kinds(facts, 1),
)

FAMILIES = [HY_V3]
