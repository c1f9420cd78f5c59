"""The tiny models of families with sliding layers that only the newer llama.cpp runs."""

from tests.families import mtp
from tests.support import models

_SLIDING, _FULL = "sliding_attention", "full_attention"
_LAYERS = {"num_hidden_layers": 3, "layer_types": [_SLIDING, _FULL, _SLIDING]}
_ROPE = {"rope_type": "default", "rope_theta": 300.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 96}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1}
_GRANITE |= _LAYERS | {"logits_scaling": 6.0, "rope_parameters": _ROPE}
_SHARED = {"shared_expert_intermediate_size": 160, "rope_parameters": _ROPE}

CONFIGS = {
    "granite_swa": _GRANITE | {"layer_rope_theta": [40.0, 40.0, 0]},
    "granitemoe_swa": _GRANITE | {"intermediate_size": 96, "shared_intermediate_size": 160},
    "kolibri1": _LAYERS | _SHARED,
    "flint": _LAYERS | _SHARED | {"mlp_only_layers": [0]},
    "beam": _LAYERS
    | {"mlp_layer_types": ["dense", "sparse", "sparse"], "final_logit_softcapping": 4.0}
    | {"routed_scaling_factor": 1.7, "rope_parameters": {_SLIDING: _ROPE, _FULL: None}},
    "mellum": _LAYERS
    | {"norm_topk_prob": False}
    | {"rope_parameters": {_SLIDING: _ROPE | {"rope_theta": 40.0}, _FULL: _ROPE | _YARN}},
}
IGNORED = {"mellum": ("mtp_mlp_layer_types",)}
MTP = {"mellum": ({"num_nextn_predict_layers": 1}, mtp.of_qwen)}
NEWER = {name: {} for name in CONFIGS}


def _flint_as_released(folder):
    """With the keys that llama.cpp's converter reads, and a selection bias that is off."""
    tensors = models.tensors(folder)
    for name in [name for name in tensors if name.endswith("mlp.gate.weight")]:
        tensors[name.replace("weight", "expert_bias")] = tensors[name][:, 0].clone()
    own = {"no_rope_layer_indices": [1], "router_expert_bias": False, "score_function": "sigmoid"}
    models.save(folder, tensors, models.config_of(folder) | own)


def _with_one_rotary_base(folder):
    """llama.cpp's converter ignores `layer_rope_theta`, and so writes another model."""
    config = models.config_of(folder) | {"layer_rope_theta": None}
    models.save(folder, models.tensors(folder), config)


AS_RELEASED = {
    "flint": _flint_as_released,
    "granite_swa": _with_one_rotary_base,
}
