"""Time and peak memory of whole processes, with a warm cache and the output synced."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = Path(os.environ.get("REFOLD_BENCH_DIR", ROOT / ".bench"))
OUT = WORK / "out"
HEADER = (
    "| Job | refold | Memory | Against | Its time | Its memory | Ratio | Target |\n"
    "|---|--:|--:|---|--:|--:|--:|---|"
)
# A child starts with its parent's peak memory, so a small process in between does the measuring.
_MEASURE = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), usage.ru_utime + usage.ru_stime)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    memory: int
    cpu_seconds: float = 0.0

    def __add__(self, other):
        memory = max(self.memory, other.memory)
        return Cost(self.seconds + other.seconds, memory, self.cpu_seconds + other.cpu_seconds)


def median_cost(costs):
    return sorted(costs, key=lambda cost: cost.seconds)[len(costs) // 2]


# An installed copy has its bytecode, so a measured one may keep it too.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def clear_outputs():
    remove(OUT)


def output(name):
    """A path for a result, with nothing there yet."""
    OUT.mkdir(parents=True, exist_ok=True)
    remove(OUT / name)
    return OUT / name


def warm(*paths):
    for path in paths:
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            with file.open("rb", buffering=0) as stream:
                while stream.read(2**24):
                    pass


def measure(*command, writes=None, runs=1):
    """The fastest of `runs`. `writes` is removed before each, and is there afterwards."""
    costs = []
    for _ in range(runs):
        if writes:
            remove(writes)
        warm(*(part for part in command if isinstance(part, Path) and part.is_relative_to(WORK)))
        os.sync()
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-S", "-c", _MEASURE, *map(str, command)],
            capture_output=True,
            text=True,
        )
        os.sync()
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stderr[-2000:]}")
        memory, cpu_seconds = done.stdout.split()
        costs.append(Cost(time.perf_counter() - start, int(memory), float(cpu_seconds)))
    return min(costs, key=lambda cost: cost.seconds)


def refold(*arguments, runs=2):
    """The second run does not compile kernels."""
    writes = arguments[2] if arguments[0] == "convert" else None
    return measure(sys.executable, "-m", "refold", *arguments, writes=writes, runs=runs)


def python(code, *arguments, writes=None):
    return measure(sys.executable, "-c", code, *arguments, writes=writes)


def copy_floor(path):
    """`cp` plus `sync`."""
    copy = output("copy")
    cost = measure("cp", "-R", path, copy, writes=copy, runs=2)
    remove(copy)
    return cost


def row(job, ours, against="", theirs=None, *, at_most=None, faster=None):
    """`at_most` is a target for our time over theirs, and `faster` for theirs over ours."""
    cells = [job, _time(ours), f"{ours.memory / 1e6:.0f} MB", against, "", "", "", ""]
    if theirs:
        ratio = ours.seconds / theirs.seconds
        cells[4:6] = _time(theirs), f"{theirs.memory / 1e6:.0f} MB"
        cells[6] = f"{ratio:.2f} of its time" if at_most else f"{1 / ratio:.1f} times as fast"
        if at_most or faster:
            met = ratio <= at_most if at_most else 1 / ratio >= faster
            cells[7] = f"{at_most or faster}: {'met' if met else 'MISSED'}"
    return f"| {' | '.join(cells)} |"


def _time(cost):
    """The CPU's share shows a disk that hides it, or a core that stays idle."""
    digits = 2 if cost.seconds < 1 else 1
    cpu = f" ({cost.cpu_seconds:.{digits}f} of CPU)" if cost.cpu_seconds else ""
    return f"{cost.seconds:.{digits}f} s{cpu}"
