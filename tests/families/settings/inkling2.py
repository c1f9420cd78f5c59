"""Inkling 2's tiny models have other heads in their sliding layers, and a padded vocabulary."""

_SLIDING, _FULL = "hybrid_sliding", "hybrid"
_PLAIN = {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL, _FULL, _SLIDING]}
_PLAIN |= {"swa_num_attention_heads": 12, "swa_num_key_value_heads": 4, "swa_head_dim": 32}
_PLAIN |= {"unpadded_vocab_size": 592, "n_layers_per_attn_res_block": 2, "route_scale": 1.7}
_PLAIN |= {"d_rel": 10, "rel_extent": 14, "log_scaling_n_floor": 7, "log_scaling_alpha": 0.4}
_PLAIN |= {"qk_l2_clip_threshold": 3.0, "rel_l2_clip_threshold": 0.2, "mlp_gate_softcap": 1.5}
_PLAIN |= {"mlp_up_softcap": 2.5, "final_logit_softcapping": 4.0}
_LOOP = {"core_start": 2, "core_end": 4, "num_passes": 3, "gate_rank": 20, "is_varloop": False}

CONFIGS = {"inkling2_text": _PLAIN, "inkling2_loop_text": _PLAIN | {"loop_config": _LOOP}}
NEWER = {name: {} for name in CONFIGS}
