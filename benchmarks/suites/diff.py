"""Two equal 2 GB checkpoints, compared byte for byte, across layouts and with a quantization."""

import shutil
import tempfile
from pathlib import Path

from benchmarks import inputs, measure
from benchmarks.suites.ram_disk import PAIRS, RAM_DISK


def quantized_on_a_ram_disk(folder):
    """Medians of alternating runs, so that a busy moment falls on both."""
    model, copy = (shutil.copytree(inputs.llama_1b(), folder / name) for name in ("a", "b"))
    conversion = ("convert", model, gguf := folder / "model.gguf", "--quant", "q4_k_m")
    measure.refold(*conversion, "--verify", runs=1)  # which fills the caches of compiled code
    rounds = [
        (
            measure.refold(*conversion, runs=1),
            measure.refold(*conversion, "--verify", runs=1),
            measure.refold("diff", model, gguf, runs=1),
            measure.measure("cmp", model / "model.safetensors", copy / "model.safetensors"),
        )
        for _ in range(PAIRS)
    ]
    plain, verified, ours, floor = map(measure.median_cost, zip(*rounds, strict=True))
    job = "`diff`, HF against Q4_K_M GGUF, on a RAM disk"
    yield measure.row(job, ours, "`cmp`", floor, at_most=2)
    job = "Llama 1B to Q4_K_M with `--verify`, on a RAM disk"
    yield measure.row(job, verified, "without it", plain, at_most=1.25)


def run():
    if RAM_DISK.is_dir():
        with tempfile.TemporaryDirectory(dir=RAM_DISK) as name:
            yield from quantized_on_a_ram_disk(Path(name))
    model = inputs.llama_1b()
    copy = measure.output("copy-of-llama")
    shutil.copytree(model, copy)
    files = [folder / "model.safetensors" for folder in (model, copy)]
    floor = measure.measure("cmp", *files, runs=3)
    ours = measure.refold("diff", model, copy, "--bytes", runs=3)
    yield measure.row("`diff --bytes`, Llama 1B", ours, "`cmp`", floor, at_most=1.5)
    measure.remove(copy)
    for label, name, flags, target in (
        ("Meta at TP 2", "meta", ("--to", "meta", "--tp", 2), 3),
        ("BF16 GGUF", "bf16.gguf", (), 3),
        ("Q8_0 GGUF", "q8.gguf", ("--quant", "q8_0"), None),
    ):
        other = measure.output(name)
        measure.refold("convert", model, other, *flags, runs=1)
        ours = measure.refold("diff", model, other, runs=3)
        yield measure.row(f"`diff`, HF against {label}", ours, "`cmp`", floor, at_most=target)
        measure.remove(other)
