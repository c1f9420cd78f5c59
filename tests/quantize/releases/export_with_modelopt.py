"""Run as a program, since importing ModelOpt patches transformers: SOURCE FOLDER RECIPE...

FOLDER/RECIPE gets ModelOpt's export, and FOLDER/RECIPE.pt the weights as ModelOpt decodes them.
"""

import sys
from pathlib import Path

import torch
import transformers
from modelopt.torch import export, quantization
from modelopt.torch.quantization import qtensor
from safetensors.torch import load_file


def decoded(stored, name, shape):
    codes, scales = stored[name], stored[f"{name}_scale"]
    if codes.dtype == torch.uint8:
        kind = qtensor.MXFP4QTensor if scales.dtype == torch.uint8 else qtensor.NVFP4QTensor
        blocks = {-1: shape[1] // scales.shape[1]}
    elif scales.dtype == torch.uint8:
        kind, blocks = qtensor.MXFP8QTensor, None
    else:
        kind, blocks = qtensor.FP8QTensor, {-1: 128, -2: 128} if scales.ndim == 4 else None
        scales = scales.reshape(scales.shape[::2] if blocks else (-1, 1))
    return kind(shape, torch.float32, codes).dequantize(
        scale=scales, block_sizes=blocks, double_scale=stored.get(f"{name}_scale_2")
    )


def main(source, folder, *recipes):
    for recipe in recipes:
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        weights = {name: tensor.float() for name, tensor in model.state_dict().items()}
        quantization.quantize(
            model, getattr(quantization, recipe), lambda model: model(torch.arange(9)[None])
        )
        export.export_hf_checkpoint(model, export_dir=Path(folder, recipe))
        stored = load_file(Path(folder, recipe, "model.safetensors"))
        for name in (name for name in weights if f"{name}_scale" in stored):
            weights[name] = decoded(stored, name, weights[name].shape)
        torch.save(weights, Path(folder, f"{recipe}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
