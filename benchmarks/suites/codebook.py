"""Unpacking a 1B Q4_K_M into the codebook layout, and packing it again."""

import filecmp

from benchmarks import inputs, measure


def run():
    source, student = measure.output("q4_k_m.gguf"), measure.output("student")
    again = measure.output("again.gguf")
    measure.refold("convert", inputs.llama_1b(), source, "--quant", "q4_k_m", runs=1)
    unpacking = measure.refold("convert", source, student, "--to", "codebook")
    packing = measure.refold("convert", student, again)
    assert filecmp.cmp(source, again, shallow=False)
    floor, against = measure.copy_floor(student), "`cp` of the codebook folder"
    yield measure.row("Llama 1B, Q4_K_M to codebook", unpacking, against, floor, at_most=3)
    yield measure.row("Llama 1B, codebook to Q4_K_M", packing, against, floor, at_most=3)
