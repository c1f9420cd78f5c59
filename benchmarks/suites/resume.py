"""Jobs killed at nine tenths of their output and run again."""

import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import inputs
from benchmarks.measure import files_of, measure, output, refold, remove, row, warm
from benchmarks.suites.core import gpt_oss


def bytes_written(job):
    counts = Path(f"/proc/{job.pid}/io").read_text().split()
    return int(counts[counts.index("wchar:") + 1])


def killed_and_rerun(title, source, out, *flags, runs):
    whole = refold("convert", source, out, *flags, runs=runs)
    size = sum(file.stat().st_size for file in files_of(out))
    remove(out)
    warm(source)
    os.sync()
    command = [sys.executable, "-m", "refold", "convert", source, out, *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None and bytes_written(job) < 0.9 * size:
            time.sleep(0.005)
        job.kill()
    if out.exists():
        sys.exit("The job ended before it was killed.")
    rest = measure(*command)
    remove(out)
    return row(f"{title}, rerun after a kill at 90%", rest, "the whole job", whole, at_most=0.33)


def run():
    """A rerun checks what was written, which shows most where the disk is the limit."""
    flags = ("--quant", "q4_k_m", "--threads", "1")
    short, long = "Llama 1B to Q4_K_M, one thread", "GPT-OSS, 4 layers, to BF16, one thread"
    yield killed_and_rerun(short, inputs.llama_1b(), output("out.gguf"), *flags, runs=2)
    yield killed_and_rerun(
        long, gpt_oss(4), output("out"), "--dtype", "bf16", "--threads", "1", runs=1
    )
