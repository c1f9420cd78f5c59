"""The tiny models of mixtures that only the newer llama.cpp runs."""

import re

import refold
from tests.families import mtp
from tests.support import models
from tests.support.models import torch

_SLIDING, _FULL = "sliding_attention", "full_attention"
_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 96}
_ROPE = {"rope_type": "default", "rope_theta": 300.0}
_HALF = {"partial_rotary_factor": 0.5}

CONFIGS = {
    "hy_v3": {"num_shared_experts": 2, "router_scaling_factor": 1.7, "rope_parameters": _ROPE},
    "laguna": {"layer_types": [_FULL, _SLIDING], "num_attention_heads_per_layer": [8, 10]}
    | {"shared_expert_intermediate_size": 160, "moe_routed_scaling_factor": 1.7}
    | {
        "rope_parameters": {
            _FULL: _ROPE | _YARN | _HALF | {"beta_fast": 4.0, "attention_factor": 1.0},
            _SLIDING: _ROPE | {"rope_theta": 40.0, "partial_rotary_factor": 1.0},
        }
    },
    "cohere2_moe": {"num_hidden_layers": 3, "first_k_dense_replace": 1, "sliding_window_pattern": 2}
    | {"intermediate_size": 96, "prefix_dense_intermediate_size": 160, "num_shared_experts": 2}
    | {"expert_selection_fn": "sigmoid", "norm_topk_prob": False, "rms_norm_eps": 1e-4},
    "minimax_m3_vl_text": {"intermediate_size": 96, "rope_parameters": _ROPE | _HALF}
    | {"dense_intermediate_size": 160, "shared_intermediate_size": 192}
    | {"layer_types": [_FULL, "indexed_attention"], "mlp_layer_types": ["dense", "sparse"]}
    | {"index_n_heads": 2, "index_head_dim": 32, "index_block_size": 8, "index_topk_blocks": 3},
    "deepseek_v4": {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1}
    | {"num_key_value_heads": 1, "head_dim": 192, "qk_rope_head_dim": 64, "swiglu_limit": 1.5}
    | {"o_groups": 2, "o_lora_rank": 80, "index_n_heads": 20, "index_topk": 6, "hc_eps": 1e-4}
    | {"rope_theta": 40.0, "compress_rope_theta": 300.0, "rope_parameters": _YARN},
}
IGNORED = {
    "hy_v3": ("enable_moe_fp32_combine",),
    "minimax_m3_vl_text": ("rotary_dim",),
    "deepseek_v4": ("qk_rope_head_dim", "attention_bias", "num_nextn_predict_layers"),
}
NEEDS_FLASH = {"minimax_m3_vl_text": "without flash attention, llama.cpp ignores the indexer"}
NEWER = {name: {} for name in CONFIGS}


def _hy_v3_as_released(folder):
    """With its MTP layer."""
    tensors, place = models.tensors(folder), "model.layers.2."
    own = (place + name for name in ("enorm", "hnorm", "eh_proj", "final_layernorm"))
    tensors |= mtp.copied(tensors, "model.layers.1.", place) | mtp.joining(*own)
    models.save(folder, tensors, models.config_of(folder) | {"num_nextn_predict_layers": 1})


def _v4_as_released(folder):
    """With the release's names and keys, and experts in FP4."""
    names = {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc": "hc_head"}
    tensors, generator = {}, torch.Generator().manual_seed(0)
    for name, tensor in models.tensors(folder).items():
        for old, new in (names | {r"attn\.norm": "attn.kv_norm"}).items():
            name = re.sub(old, new, name)
        if ".experts." in name:
            rows, cols = tensor.shape
            tensor = torch.randint(-128, 128, (rows, cols // 2), generator=generator).to(torch.int8)
            scales = torch.randint(118, 124, (rows, cols // 32), generator=generator).byte()
            tensors[name.replace(".weight", ".scale")] = scales.view(torch.float8_e8m0fnu)
        tensors[name] = tensor
    config = models.config_of(folder) | CONFIGS["deepseek_v4"]
    config |= {"rope_scaling": config.pop("rope_parameters"), "expert_dtype": "fp4"}
    config["quantization_config"] = {"quant_method": "fp8", "scale_fmt": "ue8m0"}
    saved_only = ("layer_types", "mlp_layer_types", "compress_rates", "partial_rotary_factor")
    models.save(folder, tensors, {k: v for k, v in config.items() if k not in saved_only})


def _m3_as_released(folder):
    """With the release's class and keys."""
    config = models.config_of(folder) | {"n_shared_experts": 2, "moe_layer_freq": [0, 1]}
    sparse = {"num_index_heads": 2, "index_dim": 32, "topk_blocks": 3, "block_size": 8}
    sparse |= {"local_block": 1, "attention_freq": [0, 1]}
    config["sparse_attention_config"] = {f"sparse_{key}": value for key, value in sparse.items()}
    config |= {"architectures": ["MiniMaxM3SparseForCausalLM"], "rotary_dim": 24}
    refold.convert(folder, folder.with_name("split"), experts="split")
    models.save(folder, models.tensors(folder.with_name("split")), config)


AS_RELEASED = {
    "minimax_m3_vl_text": _m3_as_released,
    "hy_v3": _hy_v3_as_released,
    "deepseek_v4": _v4_as_released,
}
