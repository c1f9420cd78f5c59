"""transformers' tensors and configs under Megatron's names, by hand and without refold."""

import re

from tests.support.models import torch

LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def fused_qkv(q, k, v, groups):
    parts = [part.unflatten(0, (groups, -1)) for part in (q, k, v)]
    return torch.cat(parts, 1).flatten(0, 1)


def megatron_state(model, padded_vocab=256):
    """The local layer spec's state dict on a single rank. The padding is not zero."""
    config, state = model.config, {}

    def padded(weight):
        return torch.cat(
            [weight, weight.new_full((padded_vocab - len(weight), weight.shape[1]), 7)]
        )

    def put(name, *modules, join=torch.cat):
        for part in ("weight", "bias"):
            if getattr(modules[0], part, None) is not None:
                state[f"{name}.{part}"] = join([getattr(module, part) for module in modules])

    state["embedding.word_embeddings.weight"] = padded(model.model.embed_tokens.weight)
    if not config.tie_word_embeddings:
        state["output_layer.weight"] = padded(model.lm_head.weight)
    put("decoder.final_layernorm", model.model.norm)
    for number, layer in enumerate(model.model.layers):
        at, attention, mlp = f"decoder.layers.{number}", layer.self_attn, layer.mlp
        put(f"{at}.input_layernorm", layer.input_layernorm)
        put(f"{at}.pre_mlp_layernorm", layer.post_attention_layernorm)
        put(
            f"{at}.self_attention.linear_qkv",
            *(attention.q_proj, attention.k_proj, attention.v_proj),
            join=lambda parts: fused_qkv(*parts, config.num_key_value_heads),
        )
        put(f"{at}.self_attention.linear_proj", attention.o_proj)
        put(f"{at}.self_attention.q_layernorm", getattr(attention, "q_norm", None))
        put(f"{at}.self_attention.k_layernorm", getattr(attention, "k_norm", None))
        if hasattr(attention, "sinks"):
            state[f"{at}.self_attention.core_attention.softmax_offset"] = attention.sinks
        if hasattr(mlp, "experts"):
            put(f"{at}.mlp.router", mlp.router if hasattr(mlp, "router") else mlp.gate)
            state |= {f"{at}.mlp.experts.{name}": t for name, t in _experts(mlp.experts)}
        else:
            put(f"{at}.mlp.linear_fc1", mlp.gate_proj, mlp.up_proj)
            put(f"{at}.mlp.linear_fc2", mlp.down_proj)
    return {name: tensor.detach().contiguous().clone() for name, tensor in state.items()}


def _experts(experts):
    def halves(alternating):
        return torch.cat([alternating[0::2], alternating[1::2]])

    for n, (first, second) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
        if hasattr(experts, "down_proj_bias"):  # GPT-OSS
            first, second = halves(first.T), second.T
            yield f"local_experts.{n}.linear_fc1.bias", halves(experts.gate_up_proj_bias[n])
            yield f"local_experts.{n}.linear_fc2.bias", experts.down_proj_bias[n]
        yield f"local_experts.{n}.linear_fc1.weight", first
        yield f"local_experts.{n}.linear_fc2.weight", second


def megatron_args(config, **changes):
    """What Megatron-LM's `args` would hold for this model."""
    kind, rope = config.model_type, config.rope_parameters
    window = getattr(config, "sliding_window", None)
    args = {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "group_query_attention": True,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": getattr(config, "head_dim", None),
        "max_position_embeddings": config.max_position_embeddings,
        "vocab_size": config.vocab_size,
        "padded_vocab_size": 256,
        "normalization": "RMSNorm",
        "norm_epsilon": config.rms_norm_eps,
        "position_embedding_type": "rope",
        "rotary_base": int(rope["rope_theta"]),
        "use_rope_scaling": rope["rope_type"] == "llama3",
        "rope_scaling_factor": rope.get("factor", 8.0),
        "swiglu": True,
        "untie_embeddings_and_output_weights": not config.tie_word_embeddings,
        "add_bias_linear": getattr(config, "attention_bias", False),
        "add_qkv_bias": kind == "qwen2",
        "qk_layernorm": kind.startswith("qwen3"),
        "window_size": (window - 1, 0) if window else None,
        "num_experts": getattr(config, "num_local_experts", None),
        "params_dtype": torch.float32,
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "expert_model_parallel_size": 1,
    }
    if args["num_experts"]:
        args["moe_router_topk"] = config.num_experts_per_tok
    if kind == "qwen3_moe":
        args["moe_ffn_hidden_size"] = config.moe_intermediate_size
        args["moe_router_pre_softmax"] = not config.norm_topk_prob
        if config.mlp_only_layers:
            layers = range(config.num_hidden_layers)
            args["moe_layer_freq"] = [int(n not in config.mlp_only_layers) for n in layers]
    if kind == "gpt_oss":
        args |= {
            "swiglu": False,
            "quick_geglu": True,
            "glu_linear_offset": 1.0,
            "activation_func_clamp_value": 7.0,
            "softmax_type": "learnable",
            "window_attn_skip_freq": 2,
            "position_embedding_type": "yarn",
            "rotary_scaling_factor": 32.0,
            "yarn_correction_range_round_to_int": False,
            "expert_tensor_parallel_size": 1,
        }
    return args | changes


def stacked(state, prefix=""):
    """A dense model as torch_dist holds it: Transformer Engine's names, and layers on an axis."""
    layers = {}
    for name, tensor in state.items():
        name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        name = name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
        layers.setdefault(prefix + re.sub(r"layers\.\d+", "layers", name), []).append(tensor)
    return {name: torch.stack(ts) if ".layers." in name else ts[0] for name, ts in layers.items()}
