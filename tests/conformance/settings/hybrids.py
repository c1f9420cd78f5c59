"""The tiny models of the families with recurrent layers."""

_DELTA_NET = {"num_hidden_layers": 3, "head_dim": 64, "full_attention_interval": 3}
_DELTA_NET |= {"shared_expert_intermediate_size": 160, "linear_conv_kernel_dim": 3}
CONFIGS = {
    "qwen3_5_moe_text": _DELTA_NET,
    "qwen3_next": _DELTA_NET,
}
