"""Arcee's Trinity: gated attention, four norms, and rotary positions only in the sliding layers."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.gguf_keys import WINDOW
from refold.families.common.gguf_limits import NEEDS_WINDOW
from refold.families.common.hf import ATTENTION_BIAS, LAYER, InHf
from refold.families.common.mixtures import NUM_EXPERTS, SIGMOID_ROUTING
from refold.model.family import Family
from refold.model.mapping.config_map import computed
from refold.model.mapping.table import under
from refold.model.part import of_kind
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import SIGMOID_MIXTURE, dense_first
from refold.model.parts.norms import ATTN_NORM, ATTN_OUT_NORM, MLP_NORM, MLP_OUT_NORM
from refold.model.parts.positions import SLIDING, full_every, rotary_where

_ATTENTION = attention(qk_norm="shared", gate=True, positions=rotary_where(of_kind(SLIDING)))
_ROWS = {"post_attention_layernorm": "attn_out_norm", "self_attn.gate_proj": "q_gate"}
_ROWS |= {"pre_mlp_layernorm": "mlp_norm", "post_mlp_layernorm": "mlp_out_norm"}
_ROWS |= {"mlp.router.gate": "router", "mlp.expert_bias{|}": "selection_bias"}
_KEYS = {**SIGMOID_ROUTING, "attention.sliding_window": WINDOW}
_KEYS |= {
    "expert_weights_norm": computed(True, bool),
    "attention.sliding_window_pattern": computed(4),
}
_KEYS |= dict.fromkeys(("expert_group_count", "expert_group_used_count"), computed(1))
_GGUF = InGguf(
    "afmoe",
    {"blk.{layer}.attn_gate": "q_gate"},
    _KEYS,
    {"mup_enabled": True},
    limits=(NEEDS_WINDOW,),
)

AFMOE = Family(
    "afmoe",
    "AfmoeForCausalLM",
    decoder(
        ATTN_NORM, _ATTENTION, ATTN_OUT_NORM, MLP_NORM, dense_first(SIGMOID_MIXTURE), MLP_OUT_NORM
    ),
    defaults(vocab=200192, hidden=2048, ff=6144, heads=16, head_dim=128, context=16384, top_k=6)
    | defaults({}, expert_ff=1408, experts=64, n_shared_experts=2, first_k_dense_replace=1)
    | {"rms_norm_eps": 1e-5, "routed_scaling_factor": 1.0, "mup_enabled": False}
    | {"sliding_window": 1024, "layer_types": None, "global_attn_every_n_layers": 4},
    (InHf(under(LAYER, _ROWS)), _GGUF),
    biases=ATTENTION_BIAS,
    renamed={**NUM_EXPERTS, "num_shared_experts": "n_shared_experts"}
    | {"num_dense_layers": "first_k_dense_replace", "route_scale": "routed_scaling_factor"},
    derive=lambda facts: {"layer_types": full_every(facts["global_attn_every_n_layers"], facts)},
)

FAMILIES = [AFMOE]
