"""dots3-note's tiny model has other sizes in its sliding layers."""

import refold
from tests.families import mtp
from tests.support import models

_SLIDING = {"num_attention_heads": 6, "num_key_value_heads": 6, "q_lora_rank": 160}
_SLIDING |= {"kv_lora_rank": 96, "head_dim": 72, "qk_nope_head_dim": 56, "qk_rope_head_dim": 16}
_RELEASED_KEYS = {
    **{f"swa_{key}": size for key, size in (_SLIDING | {"v_head_dim": 32}).items()},
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "rope_theta": 300.0,
    "swa_rope_theta": 40.0,
    "sliding_window_size": 5,
}
CONFIGS = {
    "dots3_note_text": _RELEASED_KEYS
    | {"num_key_value_heads": 8, "index_n_heads": 20, "index_head_dim": 128, "index_topk": 9}
    | {"shared_experts_intermediate_size": 96, "n_shared_experts": 2, "n_group": 1, "topk_group": 1}
    | {"routed_scaling_factor": 1.7}
}
IGNORED = {"dots3_note_text": ("rope_parameters",)}  # its family reads these itself
NEWER = {"dots3_note_text": {}}


def _as_released(folder):
    """With the release's keys, split experts, and an MTP layer that no key states.

    llama.cpp's converter leaves the indexer's rotary rows in an order that llama.cpp does not
    expect. Here they are all alike, and the test of the logits judges their order.
    """
    refold.convert(folder, folder.with_name("split"), experts="split")
    tensors, place = models.tensors(folder.with_name("split")), "model.layers.3."
    for part, layer in {"self_attn": 1, "input": 1, "post": 1, "mlp": 0}.items():
        tensors |= mtp.copied(tensors, f"model.layers.{layer}.{part}", place + part)
    tensors |= mtp.joining(*(place + n for n in ("enorm", "hnorm", "eh_proj", "shared_head.norm")))
    tensors |= mtp.copied(tensors, "model.embed_tokens", "model.mtp.embed_tokens")
    for name, tensor in tensors.items():
        if ".indexer." in name and "weights_proj" not in name:
            heads = tensor.view(len(tensor) // 128, 128, -1)
            heads[:, 1:16] = heads[:, :1]
    saved_only = ("per_layer_config", "rope_parameters", "sliding_window", "mlp_layer_types")
    config = {k: v for k, v in models.config_of(folder).items() if k not in saved_only}
    config |= {"scoring_func": "sigmoid", "apply_mla_qkv_lora_rescale": True}
    models.save(folder, tensors, config | _RELEASED_KEYS | {"first_k_dense_replace": 1})


AS_RELEASED = {"dots3_note_text": _as_released}
RAW_CONFIG = {"dots3_note_text": "transformers takes away the keys that the converter reads"}
