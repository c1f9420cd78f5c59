"""The layer specs of megatron-core, and what trainers add to them."""

import functools
import runpy

from tests.layouts.megatron.stand_ins import LatentAttention, TENorm

# isort: split
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.transformer_layer import TransformerLayer

BRIDGE = ".oracles/bridge/megatron/bridge/models"


class WithOutputNorms(TransformerLayer):
    """What slime's patch makes of a layer."""

    def __init__(self, config, *others, **options):
        super().__init__(config, *others, **options)
        for name, module in (("self_attn", self.self_attention), ("mlp", self.mlp)):
            norm = TENorm(config, config.hidden_size, config.layernorm_epsilon)
            self.add_module(f"post_{name}_layernorm", norm)
            module.register_forward_hook(lambda _, __, out, norm=norm: (norm(out[0]), out[1]))


@functools.cache
def _from_bridge(file):
    return runpy.run_path(f"{BRIDGE}/{file}")


def with_value_head(model, args):
    """Replace the language head as slime, verl and Megatron-Bridge do."""
    if args.get("num_labels") and model.post_process:
        biased = args["hf_config"]["head"] == "ForTokenClassification"
        kind = _from_bridge("common/heads.py")["LinearForLastLayer"]
        model.output_layer = kind(args["hidden_size"], args["num_labels"], False, biased)
    return model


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
        if args.get("multi_latent_attention") and not args.get("q_lora_rank"):
            _from_bridge("deepseek/attention.py")["replace_mla_self_attention"](config, layer)
        if args.get("qk_layernorm_across_heads"):
            norms = _from_bridge("minimax_m2/minimax_m2_provider.py")
            attention = layer.submodules.self_attention.submodules
            attention.q_layernorm, attention.k_layernorm = (
                norms["FullDimQNorm"],
                norms["FullDimKNorm"],
            )
    mtp_spec = config.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec(
        config, block, engine, stage
    )
    return {"transformer_layer_spec": block, "mtp_block_spec": mtp_spec or None}
