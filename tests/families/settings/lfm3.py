"""LFM3's tiny model has each of its three kinds of layers."""

_SLIDING, _FULL = "sliding_attention", "full_attention"
_ROPE = {
    _SLIDING: {"rope_type": "default", "rope_theta": 40.0},
    _FULL: {"rope_type": "proportional", "rope_theta": 300.0, "partial_rotary_factor": 0.25},
}
CONFIGS = {
    "lfm3": {"num_hidden_layers": 3, "layer_types": ["conv", _FULL, _SLIDING]}
    | {"rope_parameters": _ROPE}
}
NEWER = {"lfm3": {}}
