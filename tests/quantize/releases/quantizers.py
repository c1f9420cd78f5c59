"""Releases made by each format's own library, with the weights that the library reads back."""

import copy
import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from tests.support import models, oracles

torch = oracles.module("torch")
transformers = oracles.module("transformers")

UNKNOWN = {"model_type": "unheard_of", "torch_dtype": "float16"}
PREFIX = "net.0.proj."
JOINED = (["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"])


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def integers(low, high, *shape, seed=0, dtype=torch.int32):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def words(*shape, seed=0):
    return integers(-(2**31), 2**31, *shape, seed=seed)


def save_module(folder, parts, scheme):
    """One projection of an architecture that nobody knows."""
    state = {PREFIX + leaf: tensor for leaf, tensor in parts.items()}
    return models.save(folder, state, UNKNOWN | ({"quantization_config": scheme} if scheme else {}))


def save_quantized(folder, source, quantize, scheme):
    """`quantize(weight)` gives a projection's stored parts and its decoded weight."""
    state, expected = {}, models.tensors(source)
    for name, tensor in dict(expected).items():
        if name.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight")):
            parts, expected[name] = quantize(tensor)
            state |= {name.removesuffix("weight") + leaf: part for leaf, part in parts.items()}
        else:
            state[name] = tensor
    config = models.config_of(source) | ({"quantization_config": scheme} if scheme else {})
    return models.save(folder, state, config), expected


def edit_scheme(folder, **changes):
    config = models.config_of(folder)
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def run_export(program, *arguments):
    """Run a program of this folder with AutoRound and llm-compressor, from scripts/setup-all."""
    libraries = oracles.file(oracles.ROOT / ".oracles" / "calibrators")
    settings = {"PYTHONPATH": str(libraries), "HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    command = [sys.executable, Path(__file__).with_name(program), *arguments]
    subprocess.run(command, env=os.environ | settings, check=True)


@functools.cache
def library_file(path):
    """One file of AutoGPTQ or AutoAWQ. Their packages as a whole need CUDA."""
    file = oracles.file(oracles.ROOT / ".oracles" / "quantizers" / path)
    specification = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def gptq_layer(bits, size, shape, kind="cuda"):
    """Both kinds fall back to torch on the CPU. Only `cuda_old` lets a zero point wrap."""
    layer = library_file(f"auto_gptq/nn_modules/qlinear/qlinear_{kind}.py").QuantLinear
    return layer(bits, size, shape[1], shape[0], False, weight_dtype=torch.float32)


def gptq_weight(layer):
    return layer(torch.eye(layer.infeatures)).T


def gptq(weight, bits=4, size=32, reordered=False):
    """Rounded to the nearest level here, then packed and read back by AutoGPTQ."""
    weight, (outputs, inputs) = weight.float(), weight.shape
    groups = torch.arange(inputs, dtype=torch.int32) // (inputs if size == -1 else size)
    if reordered:
        groups = groups[random(inputs).argsort()]
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low, high = (torch.stack([f(m, 1) for m in members], 1) for f in (torch.amin, torch.amax))
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = (-low / scales).round().clamp(1, 2**bits - 1)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    linear = torch.nn.Linear(inputs, outputs, bias=False)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    layer = gptq_layer(bits, size, weight.shape)
    layer.pack(linear, scales, zeros, groups)
    return layer.state_dict() | {"scales": layer.scales.half()}, gptq_weight(layer)


def gptq_scheme(bits=4, size=32, **settings):
    return {"quant_method": "gptq", "bits": bits, "group_size": size, **settings}


def transformers_fp8(block=(128, 128), **settings):
    """transformers' two operations: to block FP8, and back."""
    integration = oracles.module("transformers.integrations.finegrained_fp8")
    config = transformers.FineGrainedFP8Config(weight_block_size=block, **settings)
    holder = type("Quantizer", (), {"quantization_config": config})
    return integration.Fp8Quantize(holder), integration.Fp8Dequantize(holder)


def padded(tensor, block):
    """transformers works on whole blocks only, and zeros change no block's scale."""
    rows, cols = (-size % step for size, step in zip(tensor.shape[-2:], block, strict=True))
    return torch.nn.functional.pad(tensor.float(), (0, cols, 0, rows))


def fp8_weight(codes, scales, block):
    whole = transformers_fp8()[1]._dequantize_one(padded(codes, block), scales, torch.float32)
    return whole[..., : codes.shape[-2], : codes.shape[-1]]


def fp8(weight, block=(32, 32), **settings):
    stored = transformers_fp8(block, **settings)[0].convert({"m.weight": padded(weight, block)})
    codes = stored["m.weight"][..., : weight.shape[-2], : weight.shape[-1]]
    scales = stored["m.weight_scale_inv"]
    return {"weight": codes, "weight_scale_inv": scales}, fp8_weight(codes, scales, block)


def fp8_scheme(block=(32, 32), **settings):
    return {"quant_method": "fp8", "weight_block_size": block and list(block), **settings}


def compress(model, folder, groups):
    """Calibrated by each block's range, and compressed in place. Gives the compressor."""
    library = oracles.module("compressed_tensors")
    quantization = oracles.module("compressed_tensors.quantization")
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            parent, _, own = name.rpartition(".")
            names = next((names for names in JOINED if own in names), [own])
            joined = [model.get_submodule(f"{parent}.{other}").weight.data for other in names]
            _calibrate(module, scheme.weights, torch.cat(joined))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return compressor


def _calibrate(module, arguments, joined):
    """llm-compressor gives the weights that vLLM has `joined` one global scale."""
    helpers = oracles.module("compressed_tensors.quantization.utils")
    weight = module.weight.data
    rows, cols = weight.shape
    block = arguments.block_structure or {"tensor": (rows, cols), "channel": (1, cols)}.get(
        arguments.strategy, (1, arguments.group_size)
    )
    whole = padded(weight, block).to(weight.dtype)
    blocks = whole.reshape(-1, block[0], whole.shape[1] // block[1], block[1])
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = helpers.generate_gparam(joined.min(), joined.max())
        module.weight_global_scale.data.copy_(overall)
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    scales, zeros = helpers.calculate_qparams(low, high, arguments, overall)
    module.weight_scale.data.copy_(scales.reshape(module.weight_scale.shape))
    module.weight_zero_point.data.copy_(zeros.reshape(module.weight_scale.shape))
    for name, parameter in module.named_parameters():
        if name.startswith("input_"):
            parameter.data.fill_(name.endswith("scale"))


def bitsandbytes_model(source, folder, **settings):
    """Quantized and saved by transformers, and then dequantized by the library."""
    oracles.module("bitsandbytes")
    config = transformers.BitsAndBytesConfig(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, dtype=torch.bfloat16, device_map="cpu"
    )
    model.save_pretrained(folder)
    functional = oracles.module("bitsandbytes.functional")
    flat = functools.partial(dequantized_as_one_row, functional.dequantize_4bit)
    with mock.patch.object(functional, "dequantize_4bit", flat):
        return model.dequantize(torch.bfloat16).eval()


def dequantized_as_one_row(dequantize, packed, state):
    """The library's AVX-512 kernel takes the wrong scales where a block spans two rows."""
    flat = copy.copy(state)
    flat.shape = torch.Size((1, state.shape.numel()))
    return dequantize(packed, flat).reshape(state.shape)
