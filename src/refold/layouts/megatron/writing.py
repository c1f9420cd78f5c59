"""The arguments that are written beside a model's weights, and the line that starts a run."""

import json
from typing import Any

from refold.basics.errors import RefoldError, listed
from refold.containers.unpickler import Symbol
from refold.layouts.common.reconcile import reconcile
from refold.layouts.common.resolve_config import describe_stated
from refold.layouts.megatron import config
from refold.layouts.megatron.arguments import MEGATRON_LM_NAMES, Arguments
from refold.layouts.megatron.distributed_writing import NUMBERED
from refold.layouts.megatron.rank_writing import UNEVEN, stage_sizes
from refold.model.job import Job
from refold.model.model import Model
from refold.model.roles import BIAS
from refold.spellings.megatron.names import ENGINE, GROUPED, IMPLEMENTATION
from refold.spellings.megatron.specs import in_megatron

MULTIPLE, _EXPERT_TP = "make_vocab_size_divisible_by", "expert_tensor_parallel_size"
SETTINGS = (IMPLEMENTATION, GROUPED, MULTIPLE, NUMBERED, _EXPERT_TP, *UNEVEN)
_NAME = "megatron"


def core_arguments(model: Model, job: Job) -> dict[str, Any]:
    """Return them under megatron-core's names, unless, read back, they mean another model."""
    spelling, facts = in_megatron(model.known_family), model.facts
    for fact, ours, theirs in spelling.misstated(model):
        text = f"{fact} is {json.dumps(ours):.80} and would be {json.dumps(theirs):.80}"
        job.notes.refuse(fact.partition(".")[0], f"megatron-core would run another model: {text}.")
    biased = {key.role for key in model.implied_keys() if key.part == BIAS}
    own = {key: facts[key] for key in config.HF_KEYS if key in facts}
    if own.get("model_type") not in spelling.family.other_names:
        own["model_type"] = spelling.family.name
    for roles, fact in (("o", "attention_bias"), ("down", "mlp_bias")):
        own[fact] = bool(facts.get(fact)) if fact in spelling.family.switches else roles in biased
    args = spelling.arguments(model) | {config.HF_CONFIG: own}
    _, stated, guesses = config.read_config(Arguments(args, f"The {_NAME} layout"), (), None, {})
    reconcile(model, config.ENGINE, lambda _: describe_stated(stated, guesses), job.notes)
    return args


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
    if activation not in ("silu", "quick_gelu"):  # Megatron-LM has no flag for it
        args["activation_func"] = activation
    args |= {theirs: args[ours] for theirs, ours in MEGATRON_LM_NAMES.items() if ours in args}
    args |= {
        "padded_vocab_size": args["vocab_size"] + -args["vocab_size"] % (multiple * options.tp),
        MULTIPLE: multiple,
        "untie_embeddings_and_output_weights": not args.pop("share_embeddings_and_output_weights"),
        "group_query_attention": args["num_query_groups"] != args["num_attention_heads"],
        "swiglu": activation == "silu",
        "quick_geglu": activation == "quick_gelu",
        "rotary_percent": args.get("rotary_percent", 1.0),
        "rotary_interleaved": args.get("rotary_interleaved", False),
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
        **_stages(model, job),
    }
    if job.setting(NUMBERED, False, (True, False)):
        if options.container != "torch_dist":
            raise RefoldError(f"--set {NUMBERED}=true needs --container torch_dist.")
        args[NUMBERED] = True
    if args[GROUPED] and args[IMPLEMENTATION] != ENGINE:
        raise RefoldError(f"--set {GROUPED}=true needs {IMPLEMENTATION}={ENGINE}.")
    trainer = in_megatron(model.known_family).trainer
    if args[IMPLEMENTATION] != ENGINE and (trainer or args.get("apply_layernorm_1p")):
        raise RefoldError(
            f"The local layer spec cannot build a {model.known_family.name} model. "
            f"Leave out --set {IMPLEMENTATION}."
        )
    return args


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
    tp, groups = job.options.tp, args["num_query_groups"]
    weights = {key: t for key, t in model.tensors.items() if key.part != BIAS and not key.expert}

    def rows_of(*held: str) -> int:
        return sum({k.role: t.rows for k, t in weights.items() if k.role in held}.values())

    shared = {
        "attention heads": args["num_attention_heads"],
        # With fewer groups than ranks, the ranks of a group share its rows.
        "key/value heads": tp if tp % groups == 0 else groups,
        "rows of QKV": rows_of("q", "q_gate", "k", "v"),
        "linear key heads": args.get("linear_num_key_heads", 0),
        "channels of the shared expert": rows_of("shared_up"),
        "hidden channels": rows_of("next_join"),
        "feed-forward channels": rows_of("up"),
        "expert channels": args.get("moe_ffn_hidden_size", 0) * tp // args[_EXPERT_TP],
    }
    if job.setting(IMPLEMENTATION, ENGINE) != ENGINE:
        shared["low-rank query channels"] = rows_of("q_down")
        shared["low-rank key/value channels"] = rows_of("kv_down", "k_rope")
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


def _stages(model: Model, job: Job) -> dict[str, int]:
    """Return the arguments that give the first or the last stage a number of layers of its own."""
    pp = job.options.pp
    args: dict[str, int] = {}
    for flag, key in UNEVEN.items():
        if (layers := job.setting(flag, None)) is not None:
            if type(layers) is not int or layers < 1 or pp == 1:
                raise RefoldError(f"--set {flag} needs a positive number, and a --pp above 1.")
            args |= {flag: layers, key: layers}
    sizes = stage_sizes(args | {"num_layers": model.layers}, pp)
    if sum(sizes) != model.layers or min(sizes) < 1:
        raise RefoldError(
            f"{pp} stages cannot share {model.layers} layers evenly. Choose a --pp that divides "
            f"them, or give the last stage the rest with --set {list(UNEVEN)[1]}=N."
        )
    return args
