"""K-EXAONE: DeepSeek-V3's mixture, and rotary positions only in the sliding layers."""

from refold.families.common.defaults import defaults
from refold.families.common.delta_net import HF_ROWS
from refold.families.common.gguf import InGguf
from refold.families.common.gguf_keys import windows
from refold.families.common.gguf_limits import NEEDS_WINDOW
from refold.families.common.hf import MLP, InHf
from refold.families.common.mixtures import (
    LISTED_DENSE,
    NUM_EXPERTS,
    ROUTING_LIMITS,
    SIGMOID_ROUTING,
)
from refold.families.exaone4 import POSITIONS, layer_types
from refold.model.family import Family
from refold.model.mapping.config_map import computed
from refold.model.parts import feed_forward
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.norms import ATTN_NORM, MLP_NORM

_PREDICTION, _BIAS = "num_nextn_predict_layers", "e_score_correction_bias{|}"
_TOWER = decoder(
    (ATTN_NORM, attention(qk_norm="shared", positions=POSITIONS), MLP_NORM),
    feed_forward.dense_where_listed(feed_forward.SIGMOID_MIXTURE),
    prediction=(
        _PREDICTION,
        (ATTN_NORM, attention(qk_norm="shared"), MLP_NORM, feed_forward.mlp()),
    ),
)
_HF = InHf(
    {MLP + _BIAS: "selection_bias", **{n: r for n, r in HF_ROWS.items() if n.startswith("mtp.")}},
    older=({f"{MLP}gate.{_BIAS}": "selection_bias"},),
    prediction_prefix="mtp.layers.{prediction}.",
)
_KEYS = {**SIGMOID_ROUTING, **LISTED_DENSE, **windows(4, 128)}
_KEYS["expert_shared_feed_forward_length"] = computed(
    lambda facts: facts["moe_intermediate_size"] * facts["n_shared_experts"]
)
_GGUF = InGguf(
    "exaone-moe",
    {},
    _KEYS,
    head="required",
    rope_factors=("llama3",),
    limits=(*ROUTING_LIMITS, NEEDS_WINDOW),
    predicts=True,
)


EXAONE_MOE = Family(
    "exaone_moe",
    "ExaoneMoeForCausalLM",
    _TOWER,
    defaults(vocab=102400, ff=16384, kv_heads=32, rms_norm_eps=1e-5, expert_ff=1024, experts=64)
    | defaults({_PREDICTION: 1}, top_k=8, n_shared_experts=1, first_k_dense_replace=1)
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
    | {"sliding_window": 4096, "layer_types": None, "mlp_layer_types": None},
    (_HF, _GGUF),
    renamed={**NUM_EXPERTS, "num_shared_experts": "n_shared_experts"},
    derive=lambda f: layer_types(f) | feed_forward.mlp_kinds(f, f["first_k_dense_replace"]),
)

FAMILIES = [EXAONE_MOE]
