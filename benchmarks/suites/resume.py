"""A long job, killed at nine tenths of its time and run again."""

import subprocess
import sys
import time

from benchmarks import inputs
from benchmarks.measure import measure, output, refold, remove, row


def run():
    out = output("out.gguf")
    arguments = ("convert", inputs.llama_1b(), out, "--quant", "q4_k_m", "--threads", "1")
    whole = refold(*arguments)
    remove(out)
    command = [sys.executable, "-m", "refold", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as job:
        time.sleep(0.9 * whole.seconds)
        job.kill()
    if out.exists():
        sys.exit("The job ended before it was killed. Run this again on a quiet machine.")
    rest = measure(*command)
    yield row(
        "Q4_K_M on one thread, rerun after a kill at 90%",
        rest,
        "the whole job",
        whole,
        at_most=0.33,
    )
