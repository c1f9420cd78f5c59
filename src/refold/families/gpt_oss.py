"""GPT-OSS: attention sinks, a bias on every projection, and experts released in MXFP4."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import MLP_NORM_AFTER_ATTENTION, InGguf
from refold.families.common.gguf_keys import EXPERT_COUNTS, windows
from refold.families.common.hf import ATTENTION, ATTENTION_BIAS, MLP, SPLIT_EXPERTS, InHf
from refold.model.family import Family
from refold.model.mapping.config_map import whole
from refold.model.mapping.table import Table, join, stack, transposed
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import experts
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import full_every

GATE_UP = join("expert_gate expert_up", per="expert_ff")
_EXPERTS: dict[str, Table] = {
    "fused": {
        "model.layers.{layer}.mlp.experts.gate_up_proj{|_bias}": stack(transposed(GATE_UP)),
        "model.layers.{layer}.mlp.experts.down_proj{|_bias}": stack(transposed("expert_down")),
    },
    "mxfp4": {
        "model.layers.{layer}.mlp.experts.gate_up_proj_{blocks|bias}": stack(GATE_UP),
        "model.layers.{layer}.mlp.experts.down_proj_{blocks|bias}": stack("expert_down"),
    },
    "split": SPLIT_EXPERTS,
}
# Unsloth trains each expert as two linear modules, with gate and up still interleaved.
_UNSLOTH: Table = {
    "model.layers.{layer}.mlp.experts.gate_up_projs.{expert}": GATE_UP,
    "model.layers.{layer}.mlp.experts.down_projs.{expert}": "expert_down",
}
_OLDER = (_UNSLOTH, {**_UNSLOTH, MLP + "router.linear": "router"})
_ROWS = {ATTENTION + "sinks{|}": "sinks", MLP + "router": "router"}
_KEYS = {
    **windows(2, 128),
    **EXPERT_COUNTS,
    "expert_feed_forward_length": whole("intermediate_size", required=True),
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0}
_YARN |= {"truncate": False, "original_max_position_embeddings": 4096}

GPT_OSS = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    decoder(ATTN_NORM, attention(sinks=True), MLP_NORM, experts(norm_topk_prob=True)),
    defaults(vocab=201088, hidden=2880, ff=2880, layers=36, heads=64, kv_heads=8, head_dim=64)
    | defaults({}, experts=128, top_k=4, context=131072, rms_norm_eps=1e-5, rope_theta=150000.0)
    | {"rope_scaling": _YARN, "sliding_window": 128, "layer_types": None, "attention_bias": True}
    | {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    (
        InHf(_ROWS, _EXPERTS, loadable_forms=("fused", "mxfp4"), older=_OLDER),
        InGguf("gpt-oss", MLP_NORM_AFTER_ATTENTION, _KEYS, biases="q k v o", head="required"),
    ),
    biases={**ATTENTION_BIAS, "router expert_gate expert_up expert_down": True},
    derive=lambda facts: {"layer_types": full_every(2, facts)},
)

FAMILIES = [GPT_OSS]
