"""Hy4's tiny model has a layer that reuses the choice of an earlier one's indexer."""

import re

from tests.support import models

CONFIGS = {
    "hy_v4": {"num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"]}
    | {"index_n_heads": 20, "index_head_dim": 128, "index_topk": 9, "n_shared_experts": 2}
    | {"routed_scaling_factor": 1.7, "swiglu_limit": 1.5, "hc_mult": 3, "hc_magnitude": 1.6}
    | {"hc_eps": 1e-4, "rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
}
IGNORED = {"hy_v4": ("qk_head_dim", "layer_types", "learnable_sink_init")}
NEWER = {"hy_v4": {}}


_RELEASED_NAMES = {
    r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre",
    r"hc_pre\.hc_head": "hc_head",
    r"(?<!self_attn)\.linear_gate": ".gate_proj",
}


def _as_released(folder):
    """With the release's names, and its hyper-connections in F32."""
    tensors = {}
    for name, tensor in models.tensors(folder).items():
        for old, new in _RELEASED_NAMES.items():
            name = re.sub(old, new, name)
        tensors[name] = tensor.float() if ".hc_" in name else tensor
    models.save(folder, tensors, models.config_of(folder))


AS_RELEASED = {"hy_v4": _as_released}
