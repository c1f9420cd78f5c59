"""The arguments that are written beside a model's weights, and the line that starts a run."""

from typing import Any

from refold.basics.errors import RefoldError, listed
from refold.containers.unpickler import Symbol
from refold.layouts.common.reconcile import find_broken, reconcile
from refold.layouts.common.resolve_config import describe_stated
from refold.layouts.megatron import config
from refold.layouts.megatron.arguments import ACTIVATION_FLAGS, MEGATRON_LM_NAMES, Arguments
from refold.layouts.megatron.distributed_writing import NUMBERED
from refold.layouts.megatron.rank_writing import UNEVEN, stage_sizes
from refold.layouts.megatron.value_head import describe_head
from refold.model.job import Job
from refold.model.model import Model
from refold.model.roles import BIAS
from refold.spellings.megatron.names import ENGINE, GROUPED, IMPLEMENTATION
from refold.spellings.megatron.specs import in_megatron
from refold.tensors.notes import Notes

MULTIPLE, _EXPERT_TP = "make_vocab_size_divisible_by", "expert_tensor_parallel_size"
SETTINGS = (IMPLEMENTATION, GROUPED, MULTIPLE, NUMBERED, _EXPERT_TP, *UNEVEN)
_FUSED_ONLY = {"index_k", "o_down", "ssm_x"}  # roles of parts that the local layer spec lacks


def core_arguments(model: Model, notes: Notes) -> dict[str, Any]:
    """Return a model's arguments under megatron-core's names. They must read back as that model."""
    spelling, facts = in_megatron(model), model.facts
    biased = {key.role for key in model.implied_keys() if key.part == BIAS}
    own = {key: facts[key] for key in config.HF_KEYS if key in facts}
    if own.get("model_type") not in spelling.family.other_names:
        own["model_type"] = spelling.family.name
    for roles, fact in (("o", "attention_bias"), ("down", "mlp_bias")):
        own[fact] = bool(facts.get(fact)) if fact in spelling.family.switches else roles in biased
    args = spelling.arguments(model) | {config.HF_CONFIG: own | describe_head(model)}

    def read_back(_model: Model) -> Model:
        stored = ["output_layer.bias"] if "score" in biased else []
        _, stated, guesses = config.read_config(Arguments(args, "Its arguments"), stored, None, {})
        return describe_stated(stated, guesses)

    reconcile(model, config.engine_of(spelling), read_back, notes)
    return args


def trainer_arguments(model: Model, job: Job, *, hybrid: bool) -> dict[str, Any]:
    """Return what Megatron-LM's `args` holds. Where releases differ in a name, it has both."""
    args, options = core_arguments(model, job.notes), job.options
    spelling = in_megatron(model)
    # megatron-core does not cut experts that have biases, so each rank then holds them whole.
    whole = args["num_moe_experts"] and args["add_bias_linear"]
    divisors = tuple(n for n in range(1, options.tp + 1) if options.tp % n == 0)
    args[_EXPERT_TP] = job.setting(
        _EXPERT_TP, 1 if whole else options.tp, (1,) if whole else divisors
    )
    _require_divisible(model, args, job)
    _check_biases(model, args, job.notes)
    multiple = job.setting(MULTIPLE, 128)
    if type(multiple) is not int or not 0 < multiple < 2**20:
        raise RefoldError(f"--set {MULTIPLE}={multiple} is not possible. Give a positive number.")
    activation, dtype = args.pop("activation_func"), options.dtype or model.dtype
    if activation not in ACTIVATION_FLAGS.values():  # Megatron-LM has no flag for it
        args["activation_func"] = activation
    if model.towers and args.get("mrope_section") and args["position_embedding_type"] == "rope":
        args["position_embedding_type"] = "mrope"  # which differs only on images
    usual = args.get(IMPLEMENTATION, ENGINE)
    groups = bool(hybrid and args["num_moe_experts"])  # its one layer spec always groups them
    args |= {theirs: args[ours] for theirs, ours in MEGATRON_LM_NAMES.items() if ours in args}
    args |= {
        "padded_vocab_size": args["vocab_size"] + -args["vocab_size"] % (multiple * options.tp),
        MULTIPLE: multiple,
        "untie_embeddings_and_output_weights": not args.pop("share_embeddings_and_output_weights"),
        "group_query_attention": args["num_query_groups"] != args["num_attention_heads"],
        "swiglu": activation == "silu",
        "quick_geglu": activation == "quick_gelu",
        **({"squared_relu": True} if activation == "squared_relu" else {}),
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
        IMPLEMENTATION: job.setting(IMPLEMENTATION, usual, (ENGINE, "local")),
        GROUPED: job.setting(GROUPED, groups, (True,) if groups else (True, False)),
        "ckpt_format": options.container or "torch",
        "tokenizer_type": None,  # any other value would replace the one that the run asks for
        "data_parallel_random_init": False,
        "iteration": 0,
        "consumed_train_samples": 0,
        "consumed_valid_samples": 0,
        **_stages(model, args.get("moe_num_hash_layers", 0), job),
    }
    if job.setting(NUMBERED, False, (True, False)):
        if options.container != "torch_dist":
            raise RefoldError(f"--set {NUMBERED}=true needs --container torch_dist.")
        args[NUMBERED] = True
    if args[GROUPED] and args[IMPLEMENTATION] != ENGINE:
        raise RefoldError(f"--set {GROUPED}=true needs {IMPLEMENTATION}={ENGINE}.")
    has_one_spec = (
        hybrid
        or model.towers
        or spelling.trainer
        or args.get("apply_layernorm_1p")
        or spelling.roles & _FUSED_ONLY
    )
    if args[IMPLEMENTATION] != usual and has_one_spec:
        raise RefoldError(
            f"The {args[IMPLEMENTATION]} layer spec cannot build a {spelling.family.name} model. "
            f"Leave out --set {IMPLEMENTATION}."
        )
    return args


def _check_biases(model: Model, args: dict[str, Any], notes: Notes) -> None:
    """Warn of the biases that Megatron adds. Beyond QKV's, it has one switch for all."""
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
    notes.add("warning", f"{text} It will report those as missing, and start them at zero.")


def _require_divisible(model: Model, args: dict[str, Any], job: Job) -> None:
    tp, groups = job.options.tp, args["num_query_groups"]
    broken = find_broken(model, in_megatron(model).assumes, tp=tp, pp=job.options.pp)
    for flag in broken.keys() & {"tp", "pp"}:
        raise RefoldError(f"Megatron {broken[flag].text}. Choose another --{flag}.")
    weights = {key: t for key, t in model.tensors.items() if key.part != BIAS and not key.expert}

    def rows_of(*held: str) -> int:
        return sum({k.role: t.rows for k, t in weights.items() if k.role in held}.values())

    shared = {
        "attention heads": args["num_attention_heads"],
        # With fewer groups than ranks, the ranks of a group share its rows.
        "key/value heads": tp if tp % groups == 0 else groups,
        "rows of QKV": rows_of("q", "q_gate", "k", "v"),
        "linear key heads": args.get("linear_num_key_heads", 0),
        "Mamba groups": args.get("mamba_num_groups", 0),
        "rows of the layers' embedding": rows_of("layer_embed"),
        "channels of the layers' embedding": rows_of("layer_embed_mix"),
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


def _stages(model: Model, hash_layers: int, job: Job) -> dict[str, int]:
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
    if sizes[0] < hash_layers:
        raise RefoldError(
            f"Only the first stage sees the tokens by which {hash_layers} layers choose their "
            f"experts. Give it those layers with --set {next(iter(UNEVEN))}={hash_layers}."
        )
    return args
