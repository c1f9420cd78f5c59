"""`--calibrate` against an importance matrix from the same text, in the same bytes.

docs/evidence/calibration.md has the method. The constants of calibration come from SmolLM2-135M and
gpt2, and never from the models that judge it.
"""

import statistics

import refold
from benchmarks import inputs, texts
from benchmarks.divergence import divergence, folder_of
from benchmarks.measure import figure, output

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-360M-Instruct", 8192
PRESETS = ("q4_k_m", "iq4_xs", "q3_k_m", "iq3_m", "q2_k")
# The targets: for the mean of the shares, and for each.
IN_GGUF, IN_OTHERS, WITH_FIT = (0.65, 0.9), (0.75, 0.95), (0.45, 0.7)


def matrix_of(name, tokens):
    def build(path):
        refold.imatrix(folder_of(name), path, text=texts.seen(), tokens=tokens)

    return inputs.cached(f"{name.replace('/', '--')}-{tokens}-imatrix.gguf", build)


def convert(name, *, calibrated, **options):
    """Return the path of each output. Several are made as a set."""
    stem = f"{'calibrated' if calibrated else 'weighted'}-{{quant}}"
    template = output(stem + ("" if {"to", "set"} & options.keys() else ".gguf"))
    if calibrated:
        options |= {"calibrate": texts.seen(), "tokens": TOKENS}
    else:
        options |= {"imatrix": matrix_of(name, TOKENS)}
    report = refold.convert(folder_of(name), template, force=True, **options)
    return [type(template)(each.destination) for each in report.outputs or [report]]


def line(job, ours, theirs, most):
    against = f"{ours / theirs:.2f} of the KL with a matrix ({theirs:.4f})"
    missed = f"{most} of the KL" if ours > most * theirs else None
    return figure(job, f"KL {ours:.4f}", against, missed=missed)


def mean_line(label, pairs, most):
    mean = statistics.mean(ours / theirs for ours, theirs in pairs)
    missed = f"{most} of the KL" if mean > most else None
    return figure(f"The mean of {label}", "", f"{mean:.2f} of the KL with a matrix", missed=missed)


def compare(name, quants, targets, found, **options):
    """Yield a row for each type, and add its two divergences to `found`."""
    both = (convert(name, quant=quants, calibrated=each, **options) for each in (True, False))
    for quant, ours, theirs in zip(quants, *both, strict=True):
        found.append((divergence(name, ours), divergence(name, theirs)))
        yield line(f"{name.split('/')[1]}, {quant}", *found[-1], targets[1])


def run():
    yield from compare(MODEL, PRESETS, IN_GGUF, found := [])
    yield mean_line("the presets", found, IN_GGUF[0])
