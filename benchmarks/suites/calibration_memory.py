"""The memory of refold and its worker together, at two depths of SmolLM2-1.7B."""

import sys
import time
from contextlib import suppress

import psutil

from benchmarks import texts
from benchmarks.divergence import folder_of
from benchmarks.measure import figure, output

MODEL, TOKENS, MOST = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 16_000, 3e9
DEPTHS = (2, 4)


def peak_of(*arguments):
    """The largest sum of both processes' resident memory, looked at every 20 ms."""
    job, peak = psutil.Popen([sys.executable, "-m", "refold", *map(str, arguments)], stdout=2), 0
    while job.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in (job, *job.children())))
        time.sleep(0.02)
    assert job.returncode == 0
    return peak


def run():
    flags, peaks = ("--quant", "q4_k_m", "--calibrate", texts.seen(), "--tokens", TOKENS), []
    for depth in DEPTHS:
        places = (folder_of(MODEL), output("model.gguf"), "--layers", f"0-{depth - 1}")
        peaks.append(peak_of("convert", *places, *flags))
        grown = "no growth with depth" if peaks[-1] > 1.05 * peaks[0] else None
        missed = "3 GB" if peaks[-1] > MOST else grown
        job = f"SmolLM2-1.7B, {depth} layers, {TOKENS:,} tokens"
        yield figure(job, f"{peaks[-1] / 1e9:.2f} GB", missed=missed)
