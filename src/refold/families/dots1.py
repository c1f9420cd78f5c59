"""dots.llm1: Qwen3's attention with DeepSeek-V3's mixture."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import InGguf
from refold.families.common.hf import ATTENTION_BIAS
from refold.families.common.mixtures import (
    N_ROUTED,
    ROUTING_LIMITS,
    SIGMOID_ROUTING,
    UNGROUPED_HEADS,
)
from refold.model.family import Family
from refold.model.part import When
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import SIGMOID_MIXTURE, dense_first, mlp
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import windows_from

_FEED_FORWARD = When("num_local_experts", dense_first(SIGMOID_MIXTURE), mlp())
_LIMITS = (*ROUTING_LIMITS, UNGROUPED_HEADS)
_NO_WINDOW = {"sliding_window": None}

DOTS1 = Family(
    "dots1",
    "Dots1ForCausalLM",
    decoder(ATTN_NORM, attention(qk_norm="shared"), MLP_NORM, _FEED_FORWARD),
    defaults(vocab=152064, hidden=4608, ff=10944, layers=62, kv_heads=32, expert_ff=1408)
    | defaults({}, experts=None, top_k=None, n_shared_experts=None, first_k_dense_replace=0)
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "norm_topk_prob": False}
    | {"sliding_window": 4096, "max_window_layers": 62, "layer_types": None},
    (InGguf("dots1", {}, SIGMOID_ROUTING, _NO_WINDOW, head="required", limits=_LIMITS),),
    biases=ATTENTION_BIAS,
    renamed=N_ROUTED,
    derive=lambda facts: windows_from(facts | {"use_sliding_window": True}),
)

FAMILIES = [DOTS1]
