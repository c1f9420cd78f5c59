"""GPT-OSS: attention sinks, a bias on every projection, and experts released in MXFP4."""

from refold.families.llama import LLAMA
from refold.mapping.table import join, stack, transposed, without
from refold.model.facts import sliding_except_every
from refold.model.family import Family

GATE_UP = join("expert_gate expert_up", per="expert_ff")

GPT_OSS = Family(
    name="gpt_oss",
    architecture="GptOssForCausalLM",
    block="gpt-oss",
    names={
        **without(LLAMA.names, "gate up down"),
        "model.layers.{layer}.self_attn.sinks{|}": "sinks",
        "model.layers.{layer}.mlp.router": "router",
    },
    expert_forms={
        "fused": {
            "model.layers.{layer}.mlp.experts.gate_up_proj{|_bias}": stack(transposed(GATE_UP)),
            "model.layers.{layer}.mlp.experts.down_proj{|_bias}": stack(transposed("expert_down")),
        },
        "mxfp4": {
            "model.layers.{layer}.mlp.experts.gate_up_proj_{blocks|bias}": stack(GATE_UP),
            "model.layers.{layer}.mlp.experts.down_proj_{blocks|bias}": stack("expert_down"),
        },
        "split": {
            "model.layers.{layer}.mlp.experts.{expert}.gate_proj": "expert_gate",
            "model.layers.{layer}.mlp.experts.{expert}.up_proj": "expert_up",
            "model.layers.{layer}.mlp.experts.{expert}.down_proj": "expert_down",
        },
    },
    loadable_forms=("fused", "mxfp4"),
    defaults={
        **LLAMA.defaults,
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "sliding_window": 128,
        "layer_types": None,
        "attention_bias": True,
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
    },
    biases={"q k v o": "attention_bias", "router expert_gate expert_up expert_down": True},
    derive=lambda facts: {"layer_types": sliding_except_every(2, facts)},
    maths=("swiglu_limit", "swiglu_alpha"),
)

FAMILIES = [GPT_OSS]
