"""Plain torch modules in place of those that megatron-core takes from libraries for GPUs.

Importing this loads megatron-core and swaps them in, under the names of the originals. Its own
specs still decide each name, and its own modules the order of rows and how ranks cut them.
"""

import importlib
import sys
import typing
import warnings
from unittest import mock

import torch
import torch._inductor.codecache  # before it could find the triton below
from torch.nn import functional

sys.modules |= dict.fromkeys(("triton", "triton.language"), mock.MagicMock(__version__="3.0.0"))
# These two are all that megatron-core needs of Python 3.12.
typing.override = lambda method: method
warnings.warn = lambda *_, **__: None

from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding  # noqa: E402
from megatron.core.extensions import transformer_engine  # noqa: E402
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear  # noqa: E402
from megatron.core.transformer.dot_product_attention import DotProductAttention  # noqa: E402
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint  # noqa: E402


class WithState(torch.nn.Module):
    """Transformer Engine's modules save an FP8 history, and load without one."""

    def get_extra_state(self):
        return None

    def set_extra_state(self, state):
        pass

    def _load_from_state_dict(self, state, prefix, *others):
        state.setdefault(f"{prefix}_extra_state", None)
        super()._load_from_state_dict(state, prefix, *others)


def parameter(config, *shape):
    return torch.nn.Parameter(torch.zeros(shape, dtype=config.params_dtype))


def norm_parameters(config, size):
    biased = config.normalization == "LayerNorm"
    return parameter(config, size), parameter(config, size) if biased else None


def normalize(x, weight, bias, config, eps):
    gain = weight + config.layernorm_zero_centered_gamma
    if bias is None:
        return functional.rms_norm(x, gain.shape, gain, eps)
    return functional.layer_norm(x, gain.shape, gain, bias, eps)


class TENorm(WithState):
    def __init__(self, config, hidden_size, eps=1e-5, has_residual=False):
        super().__init__()
        self.config, self.eps = config, eps
        self.weight, self.bias = norm_parameters(config, hidden_size)

    def forward(self, x):
        return normalize(x, self.weight, self.bias, self.config, self.eps)


class WithSizes:
    """Those of a rank's own share."""

    out_features = property(lambda self: self.weight.shape[0])
    in_features = property(lambda self: self.weight.shape[1])
    tp_size = property(lambda self: self.tp_group.size())


class TEColumnParallelLinear(WithSizes, ColumnParallelLinear):
    pass


class TERowParallelLinear(WithSizes, RowParallelLinear):
    pass


class TELayerNormColumnParallelLinear(WithSizes, ColumnParallelLinear):
    return_layernorm_output = False  # which an adapter turns on

    def __init__(self, input_size, *others, eps=None, **options):
        super().__init__(input_size, *others, **options)
        self.eps = eps or self.config.layernorm_epsilon
        self.layer_norm_weight, self.layer_norm_bias = norm_parameters(self.config, input_size)

    def forward(self, x):
        norm = self.layer_norm_weight, self.layer_norm_bias
        normed = normalize(x, *norm, self.config, self.eps)
        out, bias = super().forward(normed)
        return (out, normed) if self.return_layernorm_output else out, bias


class TELinear(WithState):
    """Every rank holds it whole."""

    parallel_mode = None

    def __init__(self, input_size, output_size, *, config, **_):
        super().__init__()
        self.weight = parameter(config, output_size, input_size)

    def forward(self, x):
        return x @ self.weight.T, None


class GroupedLinear(WithState):
    """One matrix for each of a rank's experts. They are saved as experts that run in turn are."""

    def __init__(self, num_gemms, input_size, output_size, *, config, pg_collection, **_):
        super().__init__()
        self.num_gemms, self.config, self.groups = num_gemms, config, pg_collection
        shape = [output_size, input_size]
        shape[self.axis] //= pg_collection.expt_tp.size()
        self.out_features, self.in_features = shape
        for number in range(num_gemms):
            self.register_parameter(f"weight{number}", parameter(config, *shape))

    def forward(self, x, counts):
        parts = enumerate(x.split(list(counts)))
        return torch.cat([part @ getattr(self, f"weight{n}").T for n, part in parts]), None

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        groups, sharded = self.groups, {}
        for number in range(self.num_gemms):
            expert = groups.ep.rank() * self.num_gemms + number
            place = (len(sharded_offsets), expert, groups.ep.size() * self.num_gemms)
            own = make_sharded_tensors_for_checkpoint(
                {"weight": getattr(self, f"weight{number}"), "_extra_state": None},
                "",
                {"weight": self.axis},
                (*sharded_offsets, place),
                tp_group=groups.expt_tp,
                dp_cp_group=groups.expt_dp,
            )
            replace_prefix_for_sharding(own, "", prefix)
            sharded[f"{prefix}weight{number}"] = own["weight"]
            sharded[f"{prefix}_extra_state{number or ''}"] = own["_extra_state"]
        return sharded

    def _load_from_state_dict(self, state, prefix, *others):
        for number in range(1, self.num_gemms):
            state.pop(f"{prefix}_extra_state{number}", None)
        super()._load_from_state_dict(state, prefix, *others)


class TEColumnParallelGroupedLinear(GroupedLinear):
    axis = 0


class TERowParallelGroupedLinear(GroupedLinear):
    axis = 1


class LatentAttention(DotProductAttention):
    """It needs neither of the two sizes that latent attention passes."""

    def __init__(self, *arguments, k_channels=None, v_channels=None, **options):
        super().__init__(*arguments, **options)


class TEDotProductAttention(WithState, LatentAttention):
    pass


class GroupNorm(torch.nn.Module):
    """mamba-ssm's RMSNorm, which megatron-core gives channels that are gated already."""

    def __init__(self, size, *, eps, group_size, **_):
        super().__init__()
        self.weight, self.eps, self.size = torch.nn.Parameter(torch.zeros(size)), eps, group_size

    def forward(self, x):
        groups = x.unflatten(-1, (-1, self.size))
        return functional.rms_norm(groups, (self.size,), eps=self.eps).flatten(-2) * self.weight


def convolve_and_scan(projected, kernel, bias, dt_bias, a, *, D, headdim, ngroups, **_):
    """mamba-ssm's fused Mamba2, one token at a time."""
    heads, length = len(a), projected.shape[1]
    gate, mixed, step = projected.split([heads * headdim, len(kernel), heads], -1)
    mixed = functional.conv1d(mixed.mT, kernel[:, None], bias, 1, kernel.shape[1] - 1, 1, len(bias))
    mixed = functional.silu(mixed[..., :length].mT)
    x = mixed[..., : heads * headdim].unflatten(-1, (heads, headdim))
    both = mixed[..., heads * headdim :].unflatten(-1, (2, ngroups, -1))
    b, c = both.repeat_interleave(heads // ngroups, -2).unbind(-3)
    step, state, outputs = functional.softplus(step + dt_bias)[..., None, None], 0, []
    for t in range(length):
        decay = torch.exp(step[:, t] * a[:, None, None])
        state = state * decay + step[:, t] * x[:, t, :, :, None] * b[:, t, :, None]
        outputs.append((state * c[:, t, :, None]).sum(-1) + D[:, None] * x[:, t])
    return torch.stack(outputs, 1).flatten(-2) * functional.silu(gate)


STAND_INS = {name: value for name, value in globals().items() if name.startswith("TE")} | {
    "QuantizedTensor": type("QuantizedTensor", (), {}),
    "LayerNormImpl": TENorm,
    "TEActivationOp": None,
    "is_inference_column_parallel_linear": lambda _: False,
    "require": lambda *_, **__: None,
    "HAVE_FLA": True,  # in deterministic mode, the delta net calls none of it
    "assert_causal_conv1d_deterministic": lambda _: None,
    "rotate_activation": lambda x: x,  # an orthogonal turn of queries and keys alike, for FP8
}
_LATE = (  # users of those, which megatron-core imports only when it needs them
    "extensions.transformer_engine_spec_provider",
    "models.gpt.experimental_attention_variant_module_specs",
    "models.hybrid.hybrid_model",
    "ssm.mamba_mixer",
    "transformer.multi_latent_attention",
)
sys.modules["mamba_ssm.ops.triton.layernorm_gated"] = mock.Mock(RMSNorm=GroupNorm)
sys.modules["mamba_ssm.ops.triton.ssd_combined"] = mock.Mock(
    mamba_split_conv1d_scan_combined=convolve_and_scan
)
# Some dataclasses have the original as a default already.
transformer_engine.TENorm.__new__ = lambda _, *others, **options: TENorm(*others, **options)
for name in _LATE:
    importlib.import_module(f"megatron.core.{name}")
for name, module in list(sys.modules.items()):
    if name.startswith("megatron.core."):
        vars(module).update({key: own for key, own in STAND_INS.items() if key in vars(module)})
        if name.endswith(("_provider", "_specs")):
            module.is_te_min_version = lambda *_: True
sys.modules["megatron.core.transformer.moe.moe_layer"].HAVE_TE = True
