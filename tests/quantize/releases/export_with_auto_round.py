"""Run as a program, since importing AutoRound patches transformers: SOURCE FOLDER

FOLDER/NAME gets each export, and FOLDER/NAME.pt its weights as AutoRound's own layers apply them.
"""

import shutil
import sys
from pathlib import Path

import torch
import transformers
from auto_round import AutoRound

_DOWN, _OUT = "model.layers.0.mlp.down_proj", "model.layers.0.self_attn.o_proj"
_MIXED = {_DOWN: {"bits": 2, "group_size": 64}, _OUT: {"bits": 16}}
EXPORTS = {
    "symmetric": ("auto_round", {"layer_config": _MIXED}),
    "asymmetric": ("auto_round", {"sym": False, "layer_config": _MIXED}),
    "awq": ("auto_round:auto_awq", {"sym": False, "layer_config": {_DOWN: {"group_size": 64}}}),
}


def main(source, folder):
    for name, (form, options) in EXPORTS.items():
        rounder = AutoRound(source, iters=0, disable_opt_rtn=True, group_size=32, **options)
        rounder.quantize_and_save(f"{folder}/work", format=form)
        shutil.move(next(Path(folder, "work").rglob("config.json")).parent, Path(folder, name))
        if name == "awq":  # its layers for these need GPTQModel
            continue
        model = transformers.AutoModelForCausalLM.from_pretrained(
            Path(folder, name),
            quantization_config=transformers.AutoRoundConfig(backend="torch"),
            dtype=torch.float16,
        )
        weights = {
            f"{key}.weight": layer(torch.eye(layer.scales.shape[0] * layer.group_size).half()).T
            for key, layer in model.named_modules()
            if hasattr(layer, "qweight")
        }
        torch.save(weights, Path(folder, f"{name}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
