"""Quantized releases to BF16, against copying the result; and the way back to FP8."""

import json

import numpy as np

from benchmarks import inputs, measure

# Llama 3 8B's layers, so that tensors have real widths: 1.9B parameters, 3.9 GB in BF16.
CONFIG = inputs.LLAMA_1B | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 8}
GROUP = 128


def fp8_parts(outputs, inputs):
    return {
        "weight": ("F8_E4M3", (outputs, inputs), -448, 449),
        "weight_scale_inv": ("F32", (outputs // GROUP, inputs // GROUP)),
    }


def gptq_parts(outputs, inputs):
    words = (-(2**31), 2**31)
    return {
        "qweight": ("I32", (inputs // 8, outputs), *words),
        "qzeros": ("I32", (inputs // GROUP, outputs // 8), *words),
        "scales": ("F16", (inputs // GROUP, outputs)),
        "g_idx": (
            "I32",
            (inputs,),
            0,
            inputs // GROUP,
        ),  # in no order, as activation order leaves it
    }


def put_groups_in_order(path):
    with path.open("r+b") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        for name, entry in json.loads(file.read(start - 8)).items():
            if name.endswith("g_idx"):
                file.seek(start + entry["data_offsets"][0])
                file.write(np.arange(*entry["shape"], dtype=np.int32) // GROUP)


def release(name, parts, scheme):
    def build(folder):
        tensors = {}
        for key, shape in inputs.llama_shapes(CONFIG).items():
            stored = parts(*shape) if "_proj" in key else {"weight": ("BF16", shape)}
            tensors |= {key.removesuffix("weight") + leaf: part for leaf, part in stored.items()}
        inputs.write_random(folder, tensors, CONFIG | {"quantization_config": scheme})
        if not scheme.get("desc_act"):
            put_groups_in_order(folder / "model.safetensors")

    return inputs.cached(name, build)


def run():
    fp8 = {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
    sources = {
        "4-bit GPTQ": release("gptq", gptq_parts, gptq),
        "4-bit GPTQ with activation order": release(
            "gptq-reordered", gptq_parts, gptq | {"desc_act": True}
        ),
        "block FP8": release("fp8", fp8_parts, fp8),
    }
    floor = None
    for title, source in sources.items():
        out = measure.output("decoded")
        ours = measure.refold("convert", source, out, "--dtype", "bf16")
        floor = floor or measure.copy_floor(out)  # the three outputs have one size
        job = f"Llama 1.9B, {title} to BF16"
        yield measure.row(job, ours, "`cp` of the output", floor, at_most=1.5)
    ours = measure.refold("convert", out, measure.output("fp8"), "--quant", "fp8")
    yield measure.row("Llama 1.9B, BF16 to block FP8", ours, "`cp` of the input", floor)
