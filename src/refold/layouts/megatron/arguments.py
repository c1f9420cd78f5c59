"""A run's saved arguments, from each trainer's spelling into that of megatron-core."""

from collections.abc import Mapping
from typing import Any

from refold.basics.errors import RefoldError
from refold.containers.unpickler import Instance, Symbol

MEGATRON_LM_NAMES = {
    "num_experts": "num_moe_experts",
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "use_rope_scaling": "rope_scaling",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
    "rotary_scaling_factor": "yarn_rotary_scaling_factor",
    "mscale": "yarn_mscale",
    "mscale_all_dim": "yarn_mscale_all_dim",
}
_OTHER_NAMES = {  # NeMo's, and those of older releases
    "hybrid_override_pattern": "hybrid_layer_pattern",
    "bias": "add_bias_linear",
    "qkv_bias": "add_qkv_bias",
    "rotary_percentage": "rotary_percent",
    "override_vocab_size": "vocab_size",
    "encoder_seq_length": "seq_length",
    "scale_positional_embedding": "rope_scaling",
    "scale_factor": "rope_scaling_factor",
}
ACTIVATION_FLAGS = {"swiglu": "silu", "quick_geglu": "quick_gelu", "squared_relu": "squared_relu"}
_LARGEST = 2**40


class Arguments(dict[str, Any]):
    """Plain values only. `key in arguments` tells one saved as None from one that was not saved."""

    def __init__(self, saved: Mapping[Any, Any], where: str) -> None:
        self.where = where
        values = {k: _plain(v) for k, v in saved.items() if isinstance(k, str) and _is_stated(v)}
        for theirs, ours in (MEGATRON_LM_NAMES | _OTHER_NAMES).items():
            if theirs in values and values.get(ours) is None:
                values[ours] = values[theirs]
        super().__init__(values | _implied(values))

    def with_values(self, values: Mapping[str, Any]) -> "Arguments":
        changed = Arguments({}, self.where)
        changed.update({**self, **values})
        return changed

    def section(self, key: str) -> dict[str, Any]:
        inner = self.get(key)
        return inner if isinstance(inner, dict) else {}

    def count(self, key: str) -> int | None:
        value = self.get(key)
        if value is not None and (type(value) is not int or not 0 < value < _LARGEST):
            raise RefoldError(f"{self.where}: damaged. Its {key} is not a positive whole number.")
        return value


def from_state(state: object, where: str) -> Arguments:
    """`state` is what Megatron-LM saves beside the weights, with `args` as an inert object."""
    if not isinstance(state, dict):
        return Arguments({}, where)
    version = state.get("checkpoint_version")
    if isinstance(version, int | float) and version < 2:
        raise RefoldError(
            f"{where}: its checkpoint_version is below 2, which orders QKV in another way. "
            "Load it with Megatron-LM and save it again."
        )
    args = state.get("args")
    saved = args.state if isinstance(args, Instance) else args
    return Arguments(saved if isinstance(saved, dict) else {}, where)


def from_yaml(section: object, where: str) -> Arguments:
    """Megatron-Bridge may keep megatron-core's own arguments one level down."""
    if not isinstance(section, dict):
        return Arguments({}, where)
    inner = section.get("transformer")
    return Arguments((inner if isinstance(inner, dict) else {}) | section, where)


def _is_stated(value: object) -> bool:
    return not (isinstance(value, str) and value.startswith("${"))  # a reference, in NeMo's YAML


def _plain(value: Any, nested: bool = False) -> Any:
    if isinstance(value, dict) and "_target_" not in value and not nested:
        return {key: _plain(inner, nested=True) for key, inner in value.items()}
    return list(map(_scalar, value)) if isinstance(value, list | tuple) else _scalar(value)


def _scalar(value: Any) -> Any:
    """A function or a class becomes its name, and any other object that of its type."""
    if isinstance(value, dict) and "_target_" in value:
        value = value["_target_"]
    if isinstance(value, Symbol | Instance):
        return value.name
    if value is None or isinstance(value, str | float):
        return value
    return value if isinstance(value, int) and abs(value) < 2**64 else type(value).__name__


def _implied(values: Mapping[str, Any]) -> dict[str, Any]:
    """What a trainer works out from its own switches."""
    implied: dict[str, Any] = {}
    if "untie_embeddings_and_output_weights" in values:
        untied = values["untie_embeddings_and_output_weights"]
        implied["share_embeddings_and_output_weights"] = not untied
    if values.get("group_query_attention") is False:
        implied["num_query_groups"] = None
    if "old_context_len" in values and "rope_scaling" not in values:  # NeMo 2's Llama 3.1
        implied["rope_scaling"] = True
    if isinstance(function := values.get("activation_func"), str):
        implied["activation_func"] = function.rpartition(".")[2]
    if isinstance(activation := values.get("activation"), str):
        implied["gated_linear_unit"] = activation.endswith("glu")
        implied["activation_func"] = "silu" if activation.endswith("swiglu") else activation
    if values.keys() & ACTIVATION_FLAGS and "activation_func" not in values:
        flag = next(filter(values.get, ACTIVATION_FLAGS), "")
        implied["gated_linear_unit"] = flag.endswith("glu")
        implied["activation_func"] = ACTIVATION_FLAGS.get(flag, "gelu")
    if values.get("normalization") == "rmsnorm":
        implied["normalization"] = "RMSNorm"
    return implied
