"""The tiny models of mixtures of experts, with and without latent attention."""

_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1}
_GRANITE |= {"logits_scaling": 6.0, "intermediate_size": 96}
CONFIGS = {
    "qwen2_moe": {"shared_expert_intermediate_size": 160},
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE | {"shared_intermediate_size": 160},
}
