"""megatron-core's own layer specs, with plain torch modules in place of Transformer Engine's.

The specs decide each name, and megatron-core's modules the order of rows and how ranks cut them.
"""

import runpy
from pathlib import Path

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.ssm import gated_delta_net
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.transformer_layer import TransformerLayer

BRIDGE = Path(".oracles/bridge/megatron/bridge/models")


class WithState(torch.nn.Module):
    """Transformer Engine's modules save an FP8 history, and load without one."""

    def get_extra_state(self):
        return None

    def set_extra_state(self, state):
        pass

    def _load_from_state_dict(self, state, prefix, *others):
        state.setdefault(f"{prefix}_extra_state", None)
        super()._load_from_state_dict(state, prefix, *others)


def normalized(x, weight, config):
    gain = weight + config.layernorm_zero_centered_gamma
    return torch.nn.functional.rms_norm(x, gain.shape, gain, config.layernorm_epsilon)


class Norm(WithState):
    def __init__(self, config, hidden_size, eps=None):
        super().__init__()
        self.config, self.weight = config, torch.nn.Parameter(torch.empty(hidden_size))

    def forward(self, x):
        return normalized(x, self.weight, self.config)


class NormAndLinear(ColumnParallelLinear):
    def __init__(self, input_size, *others, **options):
        super().__init__(input_size, *others, **options)
        self.layer_norm_weight = torch.nn.Parameter(torch.empty(input_size))

    def forward(self, x):
        return super().forward(normalized(x, self.layer_norm_weight, self.config))


class WholeLinear(WithState):
    def __init__(self, input_size, output_size, **_):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(output_size, input_size))

    def forward(self, x):
        return x @ self.weight.T, None


class LatentAttention(DotProductAttention):
    """It needs neither of the two sizes that latent attention passes."""

    def __init__(self, *arguments, k_channels=None, v_channels=None, **options):
        super().__init__(*arguments, **options)


class Attention(WithState, LatentAttention):
    pass


class WithOutputNorms(TransformerLayer):
    """What slime's patch makes of a layer."""

    def __init__(self, config, *others, **options):
        super().__init__(config, *others, **options)
        for name, module in (("self_attn", self.self_attention), ("mlp", self.mlp)):
            norm = Norm(config, config.hidden_size)
            self.add_module(f"post_{name}_layernorm", norm)
            module.register_forward_hook(lambda _, __, out, norm=norm: (norm(out[0]), out[1]))


class Engine(LocalSpecProvider):
    def linear(self):
        return WholeLinear

    def fuse_layernorm_and_linear(self):
        return True

    def column_parallel_layer_norm_linear(self):
        return NormAndLinear

    def layer_norm(self, rms_norm=False, for_qk=False):
        return Norm

    def core_attention(self):
        return Attention


gpt_layer_specs.TESpecProvider = variants.TESpecProvider = Engine
gpt_layer_specs.TENorm, multi_latent_attention.TELinear = Norm, WholeLinear
gated_delta_net.HAVE_FLA = True  # of which only this is left to call:
gated_delta_net.l2norm = lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def block_specs(config, args, stage):
    """The keywords of `GPTModel` that say what its layers are."""
    engine = config.transformer_impl == "transformer_engine"
    if config.experimental_attention_variant:
        block = variants.get_transformer_block_with_experimental_attention_variant_spec(
            config, stage
        )
    else:
        block = gpt_layer_specs.get_gpt_decoder_block_spec(
            config, engine, "RMSNorm", vp_stage=stage
        )
    if config.multi_latent_attention and not engine:
        for layer in block.layer_specs:
            layer.submodules.self_attention.submodules.core_attention = LatentAttention
    for layer in block.layer_specs:
        if args.get("post_mlp_layernorm"):
            layer.module = WithOutputNorms
        if args.get("qk_layernorm_across_heads"):
            norms = runpy.run_path(BRIDGE / "minimax_m2/minimax_m2_provider.py")
            attention = layer.submodules.self_attention.submodules
            attention.q_layernorm, attention.k_layernorm = (
                norms["FullDimQNorm"],
                norms["FullDimKNorm"],
            )
    mtp_spec = config.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec(
        config, block, engine, stage
    )
    return {"transformer_layer_spec": block, "mtp_block_spec": mtp_spec or None}
