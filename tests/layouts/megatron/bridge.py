"""Megatron-Bridge itself, for the ranks of `cluster`. Only they can import this."""

import dataclasses
import importlib
import sys
import types
from unittest import mock

import torch
import yaml

import tests.layouts.megatron.stand_ins  # noqa: F401  (first)
from tests.support.oracles import ROOT

# Their `__init__` would import every model and every recipe.
_BARE = ("", ".models", ".models.conversion", ".models.qwen_vl.modelling_qwen3_vl")
_BRIDGES = (
    *("deepseek", "gemma", "gemma_vl", "glm", "glm_moe_dsa", "kimi_vl", "mimo_v2_flash"),
    *("minimax_m2", "nemotronh", "qwen", "qwen_vl"),
)
for name in (f"megatron.bridge{inner}" for inner in _BARE):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(ROOT / ".oracles/bridge" / name.replace(".", "/"))]
sys.modules |= dict.fromkeys(("transformer_engine", "transformer_engine.pytorch"), mock.MagicMock())
for name in _BRIDGES:
    importlib.import_module(f"megatron.bridge.models.{name}")

from megatron.bridge.models.conversion.auto_bridge import AutoBridge  # noqa: E402
from megatron.bridge.peft.lora import LoRA  # noqa: E402
from megatron.bridge.training.utils.config_utils import _ConfigContainerBase  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.training.config.yaml_utils import safe_yaml_representers  # noqa: E402

for name, module in list(sys.modules.items()):
    if name.startswith("megatron.bridge.") and "HAVE_TE" in vars(module):
        module.HAVE_TE = True

# What needs a GPU, or would round. None of it changes a name or a shape.
_ON_THE_CPU = {
    **dict.fromkeys(("params_dtype", "pipeline_dtype"), torch.float32),
    **dict.fromkeys(("bf16", "apply_rope_fusion", "gradient_accumulation_fusion"), False),
    **dict.fromkeys(("moe_permute_fusion", "moe_shared_expert_overlap"), False),
    **dict.fromkeys(("perform_initialization", "cross_entropy_loss_fusion"), False),
    **dict.fromkeys(("use_cpu_initialization", "deterministic_mode"), True),
    "dsa_kernel_backend": "none",
    "gdn_kernel_backend": "torch",
    "moe_token_dispatcher_type": "allgather",
}


def build(source, sizes, stage):
    """Return this rank's share of the model in an HF folder, and the config that it was built by.

    `stage` has `pre_process` and `post_process`.
    """
    bridge = AutoBridge.from_hf_pretrained(source)
    by_builder = bridge._model_bridge.USE_MODEL_CONFIG_FOR_CONVERSION
    config = bridge.get_model_config() if by_builder else bridge.to_megatron_provider(False)
    for key, value in (_ON_THE_CPU | sizes).items():
        setattr(config, key, value)
    config.finalize()
    groups = ProcessGroupCollection.use_mpu_process_groups()
    if by_builder:
        model = config.get_builder_cls()(config).build_model(groups, **stage)
    else:
        config._pg_collection = groups
        model = config.provide(**stage)
    bridge.load_hf_weights([model.float().eval()])
    return model, config


def list_mappings(package, kind, names):
    """Return the HF names that a bridge's mappings give each of these Megatron names."""
    registry = getattr(sys.modules[f"megatron.bridge.models.{package}"], kind)().mapping_registry()
    return {name: registry.megatron_to_hf_lookup(name).hf_param for name in names}


def add_lora(model, settings):
    """Adapt a model in place. No factor is zero, and no two experts' own factors are equal."""
    torch.manual_seed(0)
    peft = LoRA(**{"lora_B_init_method": "xavier"} | settings)
    peft(model)
    rank = ProcessGroupCollection.use_mpu_process_groups().ep.rank()
    for name, factor in model.named_parameters():
        if ".adapter." in name and factor.ndim == 3:
            factor.data *= 1 + rank
    return peft


def run_config(**sections):
    """Return the text of `run_config.yaml`, by Megatron-Bridge's serializer."""
    kind = dataclasses.make_dataclass("Run", list(sections), bases=(_ConfigContainerBase,))
    with safe_yaml_representers():
        return yaml.safe_dump(kind(**sections).to_dict())
