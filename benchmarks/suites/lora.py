"""Merging a rank-16 adapter of every linear layer, against PEFT's load, merge and save."""

import json

from benchmarks import inputs, measure

RANK = 16
_PEFT = """
import sys
import peft, transformers
base, adapter, out = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="auto")
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(out)
"""


def _adapter(folder):
    factors, modules = {}, set()
    for name, shape in inputs.llama_shapes().items():
        if name.endswith("_proj.weight"):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{module}.lora_A.weight"] = ("F32", (RANK, shape[1]))
            factors[f"{module}.lora_B.weight"] = ("F32", (shape[0], RANK))
            modules.add(module.rpartition(".")[2])
    inputs.write_random(folder, factors)
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 32, "target_modules": sorted(modules)}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def run():
    base, adapter = inputs.llama_1b(), inputs.cached("llama-1b-lora", _adapter)
    out = measure.output("merged")
    ours = measure.refold("convert", base, out, "--lora", adapter)
    theirs = measure.python(_PEFT, base, adapter, out, writes=out)
    measure.remove(out)
    yield measure.row("Llama 1B, merge a rank-16 LoRA", ours, "PEFT", theirs, faster=5)
