"""Mixtral: Mistral with experts in place of the MLP."""

from dataclasses import replace

from refold.families.llama import MISTRAL
from refold.mapping.table import Table, join, stack, without

FUSED_EXPERTS: Table = {
    "model.layers.{layer}.mlp.gate": "router",
    "model.layers.{layer}.mlp.experts.gate_up_proj{|}": stack(join("expert_gate expert_up")),
    "model.layers.{layer}.mlp.experts.down_proj{|}": stack("expert_down"),
}

MIXTRAL = replace(
    MISTRAL,
    name="mixtral",
    architecture="MixtralForCausalLM",
    block="mixtral",
    names=without(MISTRAL.names, "gate up down"),
    expert_forms={
        "split": {
            "model.layers.{layer}.block_sparse_moe.gate": "router",
            "model.layers.{layer}.block_sparse_moe.experts.{expert}.w1": "expert_gate",
            "model.layers.{layer}.block_sparse_moe.experts.{expert}.w3": "expert_up",
            "model.layers.{layer}.block_sparse_moe.experts.{expert}.w2": "expert_down",
        },
        "fused": FUSED_EXPERTS,
    },
    defaults={
        **MISTRAL.defaults,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
)

FAMILIES = [MIXTRAL]
