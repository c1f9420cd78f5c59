"""Work spread over threads, in bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MOST_BY_DEFAULT = 8  # more would add memory, and no disk keeps up with them
_MEMORY_BUDGET = 96 * 2**20  # it grows only for more threads than that
_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_worker = threading.local()
Progress = Callable[[int, int], None]  # bytes done, bytes in all


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_BY_DEFAULT, *_cpu_quotas())


def _cpu_quotas() -> Iterator[int]:
    """Yield the cores' worth of time that each control group above this process allows it."""
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):  # a container sees its own group as the root
            words = " ".join(_text(_GROUPS / controllers / folder / file) for file in files).split()
            if len(words) == 2 and words[0].isdigit():
                yield -(-int(words[0]) // int(words[1]))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


@cache
def keep_heap() -> None:
    """Make glibc keep 62 MiB for reuse, by freeing a block of half that.

    Otherwise it returns each tile's temporaries to the system, and page faults outweigh the work.
    """
    np.empty(31 * 2**20, np.uint8)


class _Budget:
    """Bytes that threads borrow. One that needs more than there are runs alone."""

    def __init__(self, total: int) -> None:
        self.total, self.lent, self.returned = total, 0, threading.Condition()

    @contextmanager
    def lending(self, size: int) -> Iterator[None]:
        with self.returned:
            self.returned.wait_for(lambda: not self.lent or self.lent + size <= self.total)
            self.lent += size
        try:
            yield
        finally:
            with self.returned:
                self.lent -= size
                self.returned.notify_all()


def pause(seconds: float) -> None:
    """Sleep, but raise as soon as the `ordered_map` that this thread works for is given up."""
    if getattr(_worker, "given_up", threading.Event()).wait(seconds):
        raise CancelledError


def ordered_map(
    work: Callable[[_Item], _Result],
    items: Iterable[_Item],
    threads: int,
    *,
    memory: Callable[[_Item], int] = lambda item: 0,
    ahead: int | None = None,
) -> Generator[_Result, None, None]:
    """Yield results in the order of `items`. So many are started `ahead`: eight for each thread.

    `memory` estimates the bytes that an item takes while it runs. Large items wait for each other.
    """
    budget = _Budget(_MEMORY_BUDGET * max(threads, _MOST_BY_DEFAULT) // _MOST_BY_DEFAULT)

    def within_budget(item: _Item) -> _Result:
        with budget.lending(memory(item)):
            pause(0)
            return work(item)

    keep_heap()
    given_up = threading.Event()
    pool = ThreadPoolExecutor(
        threads, initializer=setattr, initargs=(_worker, "given_up", given_up)
    )
    started: deque[Future[_Result]] = deque()
    try:
        for item in items:
            started.append(pool.submit(within_budget, item))
            if len(started) > (8 * threads if ahead is None else ahead):
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        given_up.set()
        pool.shutdown(cancel_futures=True)
