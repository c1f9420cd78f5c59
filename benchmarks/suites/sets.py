"""A publisher's ten presets with an importance matrix: one run beside ten, in CPU seconds."""

import filecmp
import sys
from functools import reduce
from operator import add

from benchmarks.measure import output, refold, remove, row
from benchmarks.suites.encoders import importance_matrix, in_cpu_seconds, model

PRESETS = (
    *("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S"),
    *("Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"),
)


def run():
    source, folder = model(layers=8), output("set")
    matrix = importance_matrix(source)

    def convert(path, quant):
        return in_cpu_seconds(
            refold("convert", source, path, "--quant", quant, "--imatrix", matrix, runs=1)
        )

    together, apart = convert(folder / "{quant}.gguf", ",".join(PRESETS)), []
    for preset in PRESETS:
        path = output(f"{preset}.gguf")
        apart.append(convert(path, preset))
        if not filecmp.cmp(path, folder / path.name, shallow=False):
            sys.exit(f"{preset}: the set's file differs from that of a run of its own")
        remove(path)
    yield row("Ten presets, 8 layers", together, "ten runs", reduce(add, apart), at_most=0.6)
