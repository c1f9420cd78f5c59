"""What lets vLLM run on a CPU that lacks some of its kernels. worker.py installs it in each fork.

vLLM still reads the config, decides which modules are quantized, and joins and places every tensor.
The weights that it then holds are decoded in torch, and its float layers run them. So a GPU
kernel's limits on shapes go untested, and so does the quantizing of activations.
"""

import importlib
from unittest.mock import MagicMock

import torch
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.model_loader import base_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms.cpu import CpuPlatform
from vllm.triton_utils import dispatcher

_SCHEMES = ("w8a16_fp8", "w8a8_fp8", "w8a8_mxfp8", "wNa16", "w4a4_nvfp4")
_MIXTURES = ("w8a8_fp8", "w8a8_mxfp8", "wna16", "w4a4_nvfp4")
_CHOOSERS = [
    importlib.import_module(f"vllm.model_executor.layers.quantization.{name}")
    for name in (
        "fp8",
        *(f"compressed_tensors.schemes.compressed_tensors_{each}" for each in _SCHEMES),
        *(
            f"compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_{each}"
            for each in _MIXTURES
        ),
    )
]
_OPTIONAL = (
    "input_scale",
    "input_global_scale",
    "_zero_point",
    "q_scale",
    "k_scale",
    "v_scale",
    "prob_scale",
)
_OPTIONAL += ("routed_experts.e_score_correction_bias",)  # Laguna's, which vLLM never loads
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]) * torch.tensor([[1], [-1]])
_BLOCK = 128


class LoadedError(Exception):
    """Every weight is in its place, and the request wants no more."""


def install(only_loads):
    _choose_no_kernels()
    _route_as_one_group()
    _require_every_weight()
    finish = base_loader.process_weights_after_loading

    def decode_and_finish(model, config, device):
        if only_loads:
            raise LoadedError
        for module in model.modules():
            _decode(module, config.dtype)
        finish(model, config, device)

    base_loader.process_weights_after_loading = decode_and_finish
    if only_loads:
        dispatcher._rebind_kernels = lambda *_: None  # it fails once Kimi's module is imported
        choose = CpuPlatform.get_attn_backend_cls
        CpuPlatform.get_attn_backend_cls = lambda backend, config=None, **named: choose(
            backend, named.pop("attn_selector_config", config)._replace(use_sparse=False), **named
        )


def _choose_no_kernels():
    for module in _CHOOSERS:
        for name in vars(module):
            if name.startswith("select_") and name.endswith("_backend"):
                setattr(module, name, lambda *_, **__: (MagicMock(), MagicMock()))
            elif name.startswith(("init_", "choose_")) and name.endswith("_kernel"):
                kernel = MagicMock(__name__="none", input_quant_key=lambda: None)
                setattr(module, name, MagicMock(return_value=kernel))
    Fp8Config.get_supported_act_dtypes = classmethod(lambda _: [torch.bfloat16, torch.float32])


def _route_as_one_group():
    """Without groups, the CPU's router has no sigmoid and ignores the bias. A GPU's has both."""
    route = CPURouter._compute_routing

    def grouped(self, *arguments, **named):
        usual = self.custom_routing_function is None and self.scoring_func != "sqrtsoftplus"
        if usual and not self.use_grouped_topk:
            self.use_grouped_topk, self.num_expert_group, self.topk_group = True, 1, 1
        return route(self, *arguments, **named)

    CPURouter._compute_routing = grouped


def _require_every_weight():
    """vLLM checks this itself only for a model that is not quantized."""
    load = DefaultModelLoader.load_weights

    def load_over_nans(self, model, config):
        floats = {
            name: each
            for name, each in model.named_parameters()
            if each.is_floating_point() and each.ndim and not name.endswith(_OPTIONAL)
        }
        for each in floats.values():
            each.data.fill_(torch.nan)
        load(self, model, config)
        if empty := [name for name, each in floats.items() if each.float().isnan().any()]:
            raise ValueError(f"vLLM left {len(empty)} parameters without a value: {empty[:4]}")

    DefaultModelLoader.load_weights = load_over_nans


def _decode(module, dtype):
    """Turn a quantized module into the float module that computes the same."""
    held = dict(module.named_parameters(recurse=False))
    names = [
        name
        for name in ("weight", "w13_weight", "w2_weight")
        if held.keys() & {f"{name}_scale", f"{name}_scale_inv"}
    ]
    if not names:
        return
    scheme = getattr(module, "scheme", None) or module.quant_method
    width = getattr(scheme, "num_bits", None) or 32 // int(getattr(scheme, "pack_factor", 8))
    for name in (name for name in held if "bias" not in name):
        delattr(module, name)
    for name in names:
        values = _values(held, name, width).to(dtype)
        module.register_parameter(name, torch.nn.Parameter(values, requires_grad=False))
    del module.quant_method
    dense = names == ["weight"]
    module.quant_method = (
        UnquantizedLinearMethod() if dense else UnquantizedFusedMoEMethod(module.moe_config)
    )


def _values(held, name, width):
    if (scales := held.get(f"{name}_scale_inv")) is not None:
        rows, cols = held[name].shape[-2:]
        spread = scales.float().repeat_interleave(_BLOCK, -2).repeat_interleave(_BLOCK, -1)
        return held[name].float() * spread[..., :rows, :cols]
    scales, packed = held[f"{name}_scale"], held.get(f"{name}_packed")
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    if packed is None:
        codes = held[name].float()
        scales = scales.repeat_interleave(codes.shape[-2] // scales.shape[-2], -2)
    elif (overall := held.get(f"{name}_global_scale")) is not None:
        codes = _E2M1.flatten()[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()]
        by_matrix = overall.reshape(len(codes) if codes.ndim == 3 else 1, -1)
        if (by_matrix != by_matrix[:, :1]).any():
            raise ValueError("vLLM takes one global scale for weights that have several")
        scales = scales / by_matrix[:, 0].reshape(-1, *[1] * (codes.ndim - 1))
    else:
        fields = packed[..., None] >> torch.arange(0, 32, width) & 2**width - 1
        codes = fields.flatten(-2).float() - 2 ** (width - 1)
    return codes * scales.repeat_interleave(codes.shape[-1] // scales.shape[-1], -1)
