"""The flags that a run needs beside `--use-checkpoint-args`."""

from collections.abc import Mapping
from typing import Any

from refold.layouts.megatron.rank_writing import UNEVEN
from refold.spellings.megatron.names import IMPLEMENTATION, PATTERN
from refold.spellings.megatron.part_keys import DELTA_NET_SIZES
from refold.tensors.notes import Notes

_ROUNDS = "yarn_correction_range_round_to_int"
# Arguments that change the maths, and that some release of Megatron-LM does not restore.
_NOT_RESTORED = (
    *("norm_epsilon", "qk_layernorm", "window_size", "window_attn_skip_freq"),
    *("use_rope_scaling", "rope_scaling_factor", "rotary_seq_len_interpolation_factor"),
    *("rotary_scaling_factor", "yarn_original_max_position_embeddings"),
    *("yarn_beta_fast", "yarn_beta_slow", _ROUNDS),
    *("softmax_type", "quick_geglu", "glu_linear_offset", "activation_func_clamp_value"),
    *("moe_router_score_function", "moe_router_enable_expert_bias", "moe_shared_expert_gate"),
    *("moe_router_topk_scaling_factor", "moe_router_num_groups", "moe_router_group_topk"),
    *("multi_latent_attention", "q_lora_rank", "kv_lora_rank", "qk_head_dim", "v_head_dim"),
    *("qk_pos_emb_head_dim", "rope_type", "mscale", "mscale_all_dim", "mtp_num_layers"),
    *("attention_output_gate", "experimental_attention_variant", "linear_attention_freq"),
    *DELTA_NET_SIZES,
    *("csa_window_size", "csa_compress_ratios", "csa_compress_rotary_base", "moe_num_hash_layers"),
    *("output_projection_groups", "output_projection_lora_rank"),
    *("enable_mhc_connections", "mhc_num_residual_streams", "mhc_sinkhorn_iterations"),
    "mhc_norm_eps_inside_sqrt",
    *("dsa_indexer_n_heads", "dsa_indexer_head_dim", "dsa_indexer_topk", "dsa_indexer_topk_freq"),
    *("dsa_indexer_skip_topk_offset", "dsa_indexer_rope_interleaved", "dsa_indexer_k_norm_epsilon"),
    *UNEVEN,
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "ckpt_format", IMPLEMENTATION),
)
_USUAL = {
    "softmax_type": "vanilla",
    "dsa_indexer_topk_freq": 1,
    "original_max_position_embeddings": 4096,
}
_QUERY_NORM = (
    "For latent attention without a low-rank query, megatron-core 0.21's own layer spec adds a "
    "norm that this model lacks. Start the run with Megatron-Bridge, which leaves it out."
)
_NO_FLAG = {"beta_fast": 32, "beta_slow": 1}  # of latent attention, with their values then


def note_launch_line(args: Mapping[str, Any], trainer: str | None, notes: Notes) -> None:
    """Say how to start a run. `trainer` has the model's layer spec, if Megatron-LM does not."""
    if trainer:
        notes.add("info", f"The names are those of {trainer}'s layer spec for this model.")
        return
    if args.get("multi_latent_attention") and not args.get("q_lora_rank"):
        notes.caveat("q_lora_rank", _QUERY_NORM)
    keys = [*_NOT_RESTORED, "original_max_position_embeddings"]
    if args["expert_model_parallel_size"] > 1:
        keys.append("expert_model_parallel_size")
    if args["expert_tensor_parallel_size"] != args["tensor_model_parallel_size"]:
        keys.append("expert_tensor_parallel_size")
    if args.get("dsa_indexer_topk") and args["tensor_model_parallel_size"] > 1:
        args, keys = {**args, "sequence_parallel": True}, [*keys, "sequence_parallel"]
    flags = " ".join(filter(None, (_flag(key, args.get(key)) for key in keys)))
    # Without --finetune, Megatron-LM checks the parallel sizes against the saved ones.
    release = " 0.19 or later" if "--yarn-" in flags else ""
    if "--dsa-" in flags or args.get(PATTERN):
        release = " 0.21 or later" + ", as a HybridModel," * bool(args.get(PATTERN))
    notes.add("info", f"Start Megatron-LM{release} with --use-checkpoint-args {flags}")
    for key, usual in _NO_FLAG.items():
        if args.get(key, usual) != usual:
            text = f"Megatron-LM has no flag for {key}. Set it to {args[key]} in the run's config."
            notes.caveat(key, text)


def _flag(key: str, value: Any) -> str | None:
    flag = key.replace("_", "-")
    if value is False and key == _ROUNDS:
        return f"--no-{flag}"
    if not value or value == _USUAL.get(key):
        return None
    if isinstance(value, tuple | list):
        items = ",".join(map(str, value))
        return f"--{flag} {items}" if isinstance(value, tuple) else f"--{flag} '[{items}]'"
    return f"--{flag}" if value is True else f"--{flag} {value}"
