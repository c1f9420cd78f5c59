"""Two equal 2 GB checkpoints, compared byte for byte and across layouts."""

import shutil

from benchmarks import inputs, measure


def run():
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
