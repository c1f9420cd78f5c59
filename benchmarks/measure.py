"""Time and peak memory of whole processes, with a warm cache and the output synced."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.table import figure, row

__all__ = ["figure", "row"]  # so that a suite needs this module only

ROOT = Path(__file__).resolve().parents[1]
WORK = Path(os.environ.get("REFOLD_BENCH_DIR", ROOT / ".bench"))
OUT = WORK / f"out-{os.getpid()}"
# A child starts with its parent's peak memory, so a small process in between does the measuring.
_MEASURE = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), usage.ru_utime + usage.ru_stime)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Settings:
    """What the command line asked for."""

    peers = True
    repeats = True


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


def files_of(path):
    return filter(Path.is_file, [path, *path.rglob("*")])


def warm(*paths):
    for path in paths:
        for file in files_of(path):
            with file.open("rb", buffering=0) as stream:
                while stream.read(2**24):
                    pass


def measure(*command, writes=None, runs=1):
    """The fastest of `runs`. `writes` is removed before each, and is there afterwards."""
    costs = []
    for _ in range(runs if Settings.repeats else 1):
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
    writes = arguments[2] if arguments[0] == "convert" else None
    return measure(sys.executable, "-m", "refold", *arguments, writes=writes, runs=runs)


def peer(*command, writes=None):
    """Another program's cost, or None under `--no-peers`."""
    return measure(*command, writes=writes) if Settings.peers else None


def python(code, *arguments, writes=None):
    """A peer that is a few lines of Python."""
    return peer(sys.executable, "-c", code, *arguments, writes=writes)


def copy_floor(path):
    """`cp` plus `sync`."""
    copy = output("copy")
    cost = measure("cp", "-R", path, copy, writes=copy, runs=2)
    remove(copy)
    return cost
