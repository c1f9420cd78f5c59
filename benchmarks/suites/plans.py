"""The time and memory that planning the largest releases takes."""

import json

from benchmarks import inputs, measure
from tests.quantize.releases import real_releases
from tests.support.oracles import REAL

SIX_PRESETS = "q2_k,q3_k_m,q4_k_m,q5_k_m,q6_k,q8_0"


def sparse_release(name):
    """A release in DeepSeek-V3's form, with holes for data."""

    def build(folder):
        config = json.loads((REAL / name / "config.json").read_text())
        stored, _ = real_releases.inventory(config, real_releases.deepseek_layer, real_releases.fp8)
        real_releases.write(folder, REAL / name, stored)

    return str(inputs.cached(name, build))  # as text, so that the holes are not read into the cache


def run():
    if not REAL.exists():
        return
    source = sparse_release("deepseek-v3-fp8")
    for name, out, flags in (
        ("BF16", "plan", ("--dtype", "bf16")),
        ("GGUF Q4_K_M", "plan.gguf", ("--quant", "q4_k_m")),
    ):
        cost = measure.refold("convert", source, measure.output(out), *flags, "--dry-run")
        yield measure.row(f"DeepSeek-V3, the plan for {name}", cost, seconds=10)
    source, out = sparse_release("kimi-k2-instruct"), measure.output("set") / "{quant}.gguf"
    flags = ("--quant", SIX_PRESETS, "--accept", "rope_scaling", "--dry-run")
    cost = measure.refold("convert", source, out, *flags)
    yield measure.row("Kimi K2, the plan for six presets", cost, seconds=8)
    flags = ("--to", "megatron", "--container", "torch_dist", "--dry-run")
    cost = measure.refold("convert", source, measure.output("start"), *flags)
    yield measure.row("Kimi K2, the plan for Megatron's torch_dist", cost)
