"""A tiny GLM-5-Next, which transformers has only with its vision tower."""

from tests.families import mtp, tiny
from tests.layouts.gguf import home_made
from tests.support import models
from tests.support.models import torch, transformers

NAME = "glm5_next_text"
_LINEAR = {"num_heads": 8, "head_dim": 64, "short_conv_kernel_size": 3, "gate_lower_bound": -3.0}
_TEXT = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "indexer_types": ["full", "full", "shared"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "first_k_dense_replace": 1,
    "num_key_value_heads": 8,
    "qk_rope_head_dim": 0,
    "mla_use_nope": True,
    "linear_attn_config": _LINEAR,
    "index_n_heads": 20,
    "index_head_dim": 32,
    "index_topk": 12,
    "index_kpool": 4,
    "hc_eps": 1e-4,
    "hc_sinkhorn_iters": 7,
    "swiglu_limit": 1.5,
    "routed_scaling_factor": 1.5,
    "n_shared_experts": 2,
}
_VISION = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 48}
_VISION |= {"out_hidden_size": 256, "projection_intermediate_size": 40}


def save(folder):
    text = tiny.config_of(NAME, **_TEXT).to_dict()
    config = transformers.Glm5NextConfig(text_config=text, vision_config=_VISION)
    torch.manual_seed(0)
    tiny.randomized(transformers.Glm5NextForConditionalGeneration(config)).save_pretrained(folder)
    home_made.save_bpe(folder)
    return folder


def with_mtp_layer(folder):
    """It follows the last layer, and has no hyper-connections."""
    tensors, config = models.tensors(folder), models.config_of(folder)
    place = "model.language_model.layers.3."
    layer = mtp.copied(tensors, "model.language_model.layers.1.", place)
    own = (place + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
    tensors |= {n: t for n, t in layer.items() if ".hc_" not in n} | mtp.joining(*own)
    config["text_config"]["num_nextn_predict_layers"] = 1
    return models.save(folder, tensors, config)
