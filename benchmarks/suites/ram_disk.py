"""Jobs on a RAM disk, which stands for a drive so fast that it hides none of the CPU's work."""

import os
import shutil
import tempfile
from pathlib import Path

from benchmarks import inputs
from benchmarks.measure import measure, median_cost, refold, remove, row
from benchmarks.suites.core import gpt_oss

RAM_DISK = Path(os.environ.get("REFOLD_BENCH_RAM_DISK", "/dev/shm"))
PAIRS = 3
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def against_copy(job, source, *flags, at_most):
    """Medians of alternating runs, so that a busy moment falls on both."""
    out, copy = source.with_name("out"), source.with_name("copy")
    ours, theirs = [], []
    for _ in range(PAIRS):
        ours.append(refold("convert", source, out, *flags, runs=1))
        theirs.append(measure("cp", "-R", out, copy))
        remove(copy)
    remove(out)
    ours, theirs = median_cost(ours), median_cost(theirs)
    return row(f"{job}, on a RAM disk", ours, "`cp` of the output", theirs, at_most=at_most)


def first_command(folder):
    """The README's. Of its two runs, the first downloads the model."""
    arguments = ("convert", SMOLLM, folder / "smol.gguf", "--quant", "q4_k_m", "--verify")
    return row("SmolLM2 to Q4_K_M with `--verify`", refold(*arguments))


def run():
    if not RAM_DISK.is_dir():
        return
    with tempfile.TemporaryDirectory(dir=RAM_DISK) as name:
        folder = Path(name)
        yield first_command(folder)
        llama = shutil.copytree(inputs.llama_1b(), folder / "llama")
        yield against_copy("Reshard Llama 1B", llama, "--max-shard-size", "500MB", at_most=1.15)
        remove(llama)
        packed, stacked = shutil.copytree(gpt_oss(2), folder / "mxfp4"), folder / "bf16"
        refold("convert", packed, stacked, "--dtype", "bf16", runs=1)
        cost = refold("convert", stacked, folder / "out.gguf", "--threads", 8, runs=1)
        yield row("GPT-OSS, 2 layers, stacked BF16 experts to GGUF, 8 threads", cost)
        remove(stacked), remove(folder / "out.gguf")
        job = "GPT-OSS, 2 layers, MXFP4 to fused BF16"
        yield against_copy(job, packed, "--dtype", "bf16", at_most=1.3)
