"""Qwen2-MoE: routed experts, and a shared one with a gate of its own."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, JOINED_EXPERTS, InGguf
from refold.families.common.gguf_keys import EXPERTS, Keys
from refold.families.common.hf import MLP, InHf
from refold.families.common.mixtures import LOCAL_OR_NUM_EXPERTS, projections
from refold.families.qwen2 import QWEN2
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.config_map import whole
from refold.model.mapping.table import Table, shaped, under
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import SHARED_WEIGHT, dense_between, experts, shared_expert
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import FULL, SLIDING

_SHARED = "shared_expert_intermediate_size"
SHARED_EXPERT = (shared_expert(_SHARED), SHARED_WEIGHT)
HF_ROWS: Table = under(
    MLP, {**projections("shared_expert.", "shared_"), "shared_expert_gate": "shared_router"}
)
# llama-quantize leaves out the axis of length 1, which llama.cpp's converter writes.
GGUF_ROWS: Table = {"blk.{layer}.ffn_gate_inp_shexp": shaped("shared_router", "hidden")}
GGUF_OLDER = ({"blk.{layer}.ffn_gate_inp_shexp": "shared_router"}, JOINED_EXPERTS)
GGUF_KEYS: Keys = {**EXPERTS, "expert_shared_feed_forward_length": whole(_SHARED)}


def _windows(facts: Config) -> Config:
    window = facts["sliding_window"] if facts["use_sliding_window"] else None
    sliding = range(0, facts["max_window_layers"] if window else 0, 2)
    kinds = [SLIDING if i in sliding else FULL for i in range(facts["num_hidden_layers"])]
    return {"sliding_window": window, "layer_types": facts["layer_types"] or kinds}


QWEN2_MOE = Family(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    decoder(ATTN_NORM, attention(), MLP_NORM, dense_between((experts(), SHARED_EXPERT))),
    defaults(QWEN2.defaults, hidden=2048, ff=5632, layers=24, heads=16, kv_heads=16, qkv_bias=True)
    | defaults({_SHARED: 5632}, expert_ff=1408, experts=60, top_k=4, norm_topk_prob=False)
    | {"decoder_sparse_step": 1, "mlp_only_layers": []},
    (
        InHf(HF_ROWS),
        InGguf(
            "qwen2moe",
            GGUF_ROWS,
            GGUF_KEYS,
            older=GGUF_OLDER,
            head="required",
            limits=(HEADS_FILL_HIDDEN,),
        ),
    ),
    biases={"q k v": "qkv_bias"},
    renamed=LOCAL_OR_NUM_EXPERTS,
    derive=_windows,
)

FAMILIES = [QWEN2_MOE]
