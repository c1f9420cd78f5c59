"""A model as Megatron-LM's per-rank files, with the arguments that describe it."""

from typing import Any

from refold.containers.unpickler import Symbol
from refold.errors import RefoldError, listed
from refold.job import Job
from refold.layouts.common.resolve_config import require_expressible
from refold.layouts.megatron import config
from refold.layouts.megatron.arguments import MEGATRON_LM_NAMES, Arguments
from refold.layouts.megatron.distributed_writing import NUMBERED
from refold.layouts.megatron.names import ENGINE, GROUPED, IMPLEMENTATION
from refold.model.config import rope_type
from refold.model.model import Model
from refold.model.parts.positions import SLIDING
from refold.model.roles import BIAS, Key

MULTIPLE, _EXPERT_TP = "make_vocab_size_divisible_by", "expert_tensor_parallel_size"
SETTINGS = (IMPLEMENTATION, GROUPED, MULTIPLE, NUMBERED, _EXPERT_TP)
# Arguments that change the maths, and that `--use-checkpoint-args` does not restore.
_NOT_RESTORED = (
    *("norm_epsilon", "qk_layernorm", "window_size", "window_attn_skip_freq"),
    *("use_rope_scaling", "rope_scaling_factor", "rotary_seq_len_interpolation_factor"),
    *("rotary_scaling_factor", *list(config.YARN)[1:]),
    *("softmax_type", "quick_geglu", "glu_linear_offset", "activation_func_clamp_value"),
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "ckpt_format", IMPLEMENTATION),
)


def core_arguments(model: Model, job: Job) -> dict[str, Any]:
    """Under megatron-core's names. They are refused if, read back, they mean another model."""
    family, facts = model.known_family, model.facts
    keys = set(model.implied_keys())
    biased = {key.role for key in keys if key.part == BIAS}
    oss = family.name == "gpt_oss"
    args = {key: facts[fact] for key, fact in (config.SIZES | config.NUMBERS).items()}
    args |= {
        "vocab_size": facts["vocab_size"],
        "seq_length": facts["max_position_embeddings"],
        "share_embeddings_and_output_weights": bool(facts["tie_word_embeddings"]),
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": "quick_gelu" if oss else "silu",
        "activation_func_clamp_value": facts["swiglu_limit"] if oss else None,
        "glu_linear_offset": float(oss),
        "softmax_type": "learnable" if oss else "vanilla",
        "qk_layernorm": "q_norm" in family.roles,
        "add_qkv_bias": "q" in biased,
        "add_bias_linear": bool(biased - {"q", "k", "v"}),
        **_rope(model),
        **_window(model),
        **_experts(model),
        config.HF_CONFIG: {key: facts[key] for key in config.HF_KEYS if key in facts}
        | {"model_type": family.name}
        | {"attention_bias": "o" in biased, "mlp_bias": "down" in biased},
    }
    stated, guesses = config.read_config(Arguments(args, "The megatron layout"), (), None)
    require_expressible(
        model, stated | {"vocab_size": args["vocab_size"]}, guesses, "megatron", job.notes
    )
    return args


def _rope(model: Model) -> dict[str, Any]:
    scaling = model.facts["rope_scaling"]
    kind = rope_type(scaling)
    args: dict[str, Any] = {
        "position_embedding_type": "yarn" if kind == "yarn" else "rope",
        "rope_scaling": kind == "llama3",
        "seq_len_interpolation_factor": scaling.get("factor") if kind == "linear" else None,
    }
    if kind == "llama3":
        args["rope_scaling_factor"] = scaling.get("factor")
    if kind == "yarn":
        args |= {key: scaling.get(fact, default) for key, (fact, default) in config.YARN.items()}
    return args


def _window(model: Model) -> dict[str, Any]:
    sliding = [int(kind == SLIDING) for kind in model.facts["layer_types"]]
    window = model.facts["sliding_window"] if any(sliding) else None
    return {
        "window_size": (int(window) - 1, 0) if window else None,
        "window_attn_skip_freq": sliding if window and not all(sliding) else None,
    }


def _experts(model: Model) -> dict[str, Any]:
    family, facts = model.known_family, model.facts
    if not family.sparse:
        return {"num_moe_experts": None}
    sparse = [int(bool(model.geometry.get(Key("router", layer)))) for layer in range(model.layers)]
    return {
        "num_moe_experts": facts["num_local_experts"],
        "moe_ffn_hidden_size": facts["moe_intermediate_size"],
        "moe_router_topk": facts["num_experts_per_tok"],
        "moe_router_pre_softmax": "norm_topk_prob" in family.defaults
        and not facts["norm_topk_prob"],
        "moe_layer_freq": 1 if all(sparse) else sparse,
    }


def trainer_arguments(model: Model, job: Job) -> dict[str, Any]:
    """What Megatron-LM's `args` holds. Where releases differ in a name, it has both."""
    args, options = core_arguments(model, job), job.options
    # megatron-core does not cut experts that have biases, so each rank then holds them whole.
    whole = args["num_moe_experts"] and args["add_bias_linear"]
    divisors = tuple(n for n in range(1, options.tp + 1) if options.tp % n == 0)
    args[_EXPERT_TP] = job.setting(
        _EXPERT_TP, 1 if whole else options.tp, (1,) if whole else divisors
    )
    _require_divisible(model, args, job)
    _check_biases(model, args, job)
    multiple = job.setting(MULTIPLE, 128)
    if type(multiple) is not int or not 0 < multiple < 2**20:
        raise RefoldError(f"--set {MULTIPLE}={multiple} is not possible. Give a positive number.")
    activation, dtype = args.pop("activation_func"), options.dtype or model.dtype
    args |= {theirs: args[ours] for theirs, ours in MEGATRON_LM_NAMES.items() if ours in args}
    args |= {
        "padded_vocab_size": args["vocab_size"] + -args["vocab_size"] % (multiple * options.tp),
        MULTIPLE: multiple,
        "untie_embeddings_and_output_weights": not args.pop("share_embeddings_and_output_weights"),
        "group_query_attention": args["num_query_groups"] != args["num_attention_heads"],
        "swiglu": activation == "silu",
        "quick_geglu": activation == "quick_gelu",
        "rotary_percent": 1.0,
        "rotary_interleaved": False,
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "bf16": dtype.name == "BF16",
        "fp16": dtype.name == "F16",
        "params_dtype": Symbol(f"torch.{dtype.dtype.name}"),
        "tensor_model_parallel_size": options.tp,
        "pipeline_model_parallel_size": options.pp,
        "virtual_pipeline_model_parallel_size": None,
        "expert_model_parallel_size": options.ep,
        IMPLEMENTATION: job.setting(IMPLEMENTATION, ENGINE, (ENGINE, "local")),
        GROUPED: job.setting(GROUPED, False, (True, False)),
        "ckpt_format": options.container or "torch",
        "tokenizer_type": None,  # any other value would replace the one that the run asks for
        "data_parallel_random_init": False,
        "iteration": 0,
        "consumed_train_samples": 0,
        "consumed_valid_samples": 0,
    }
    if job.setting(NUMBERED, False, (True, False)):
        if options.container != "torch_dist":
            raise RefoldError(f"--set {NUMBERED}=true needs --container torch_dist.")
        args[NUMBERED] = True
    if args[GROUPED] and args[IMPLEMENTATION] != ENGINE:
        raise RefoldError(f"--set {GROUPED}=true needs {IMPLEMENTATION}={ENGINE}.")
    flags = " ".join(filter(None, (_flag(key, args.get(key)) for key in _NOT_RESTORED)))
    if options.ep > 1:
        flags += f" --expert-model-parallel-size {options.ep}"
    if args[_EXPERT_TP] != options.tp:
        flags += f" {_flag(_EXPERT_TP, args[_EXPERT_TP])}"
    # Without --finetune, Megatron-LM checks the parallel sizes against the saved ones.
    release = " 0.19 or later" if "--yarn-" in flags else ""
    job.notes.add("info", f"Start Megatron-LM{release} with --use-checkpoint-args {flags}")
    return args


def _flag(key: str, value: Any) -> str | None:
    flag = key.replace("_", "-")
    if value is False and key in config.YARN:
        return f"--no-{flag}"
    if not value or value == "vanilla":
        return None
    if isinstance(value, tuple | list):
        items = ",".join(map(str, value))
        return f"--{flag} {items}" if isinstance(value, tuple) else f"--{flag} '[{items}]'"
    return f"--{flag}" if value is True else f"--{flag} {value}"


def _check_biases(model: Model, args: dict[str, Any], job: Job) -> None:
    """Beyond QKV's, Megatron has one switch for the biases of all linear layers."""
    linear = (
        key for key in model.tensors if key.layer is not None and model.geometry[key].axes.inputs
    )
    lacking = {k.role for k in linear if k._replace(part=BIAS) not in model.tensors}
    if not (args["add_bias_linear"] and lacking):
        return
    text = (
        f"Megatron gives all linear layers a bias or none, and {listed(sorted(lacking))} has none."
    )
    if "router" in lacking:  # whose bias would start at random values
        raise RefoldError(f"The megatron layout cannot express this model. {text}")
    job.notes.add("warning", f"{text} It will report those as missing, and start them at zero.")


def _require_divisible(model: Model, args: dict[str, Any], job: Job) -> None:
    tp, pp, groups = job.options.tp, job.options.pp, args["num_query_groups"]
    roles = {key.role for key in model.tensors}
    shared = {
        "attention heads": args["num_attention_heads"],
        # With fewer groups than ranks, the ranks of a group share its rows.
        "key/value heads": tp if tp % groups == 0 else groups,
        "rows of QKV": (args["num_attention_heads"] + 2 * groups) * args["kv_channels"],
        "feed-forward channels": args["ffn_hidden_size"] if "up" in roles else 0,
        "expert channels": args.get("moe_ffn_hidden_size", 0) * tp // args[_EXPERT_TP],
    }
    for what, size in shared.items():
        if size % tp:
            raise RefoldError(
                f"{tp} ranks cannot share {size} {what} evenly. Choose a --tp that divides them."
            )
    experts, ep = args["num_moe_experts"], job.options.ep
    if ep > 1 and not experts:
        raise RefoldError("--ep shares experts among ranks, and this model has none.")
    if experts and experts % ep:
        raise RefoldError(
            f"{ep} ranks cannot share {experts} experts evenly. Choose an --ep that divides them."
        )
    if model.layers % pp:
        raise RefoldError(
            f"{pp} stages cannot share {model.layers} layers evenly. "
            "Choose a --pp that divides them."
        )
