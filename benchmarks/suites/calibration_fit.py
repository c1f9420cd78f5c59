"""`--fit` with `--calibrate` at a preset's size, against that preset with a matrix."""

from benchmarks.divergence import divergence
from benchmarks.suites.calibration import MODEL, WITH_FIT, convert, line, mean_line

PRESETS = ("q4_k_m", "iq3_m")


def run():
    presets = convert(MODEL, quant=PRESETS, calibrated=False)
    sizes = [path.stat().st_size for path in presets]
    fitted, found = convert(MODEL, fit=",".join(map(str, sizes)), calibrated=True), []
    for preset, ours, theirs, size in zip(PRESETS, fitted, presets, sizes, strict=True):
        assert ours.stat().st_size <= size
        found.append((divergence(MODEL, ours), divergence(MODEL, theirs)))
        yield line(f"`--fit` at the size of {preset}", *found[-1], WITH_FIT[1])
    yield mean_line("`--fit`", found, WITH_FIT[0])
