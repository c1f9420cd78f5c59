"""Remote bytes, fetched in runs of small blocks and kept a while, so that none is fetched twice."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import groupby

BLOCK = 2**14
_CAPACITY = 160 * 2**20

Fetch = Callable[[int, int], bytes]  # start, stop

# Each block names the fetch that holds it, so a thread waits for bytes already on their way.
_blocks: OrderedDict[tuple[Hashable, int], tuple[Future[list[bytes]], int]] = OrderedDict()
_limits: list[int] = []
_lock = threading.Lock()


@contextmanager
def holding_at_most(size: int) -> Iterator[None]:
    """Keep fewer bytes during this block, for a job that needs the memory for something else."""
    _limits.append(size)
    try:
        yield
    finally:
        _limits.remove(size)


def read_blocks(file: Hashable, size: int, numbers: range, fetch: Fetch) -> Iterator[bytes]:
    """Return these blocks of a file of `size` bytes. Each run of absent ones is one `fetch`."""
    claimed: list[tuple[Future[list[bytes]], list[int]]] = []
    with _lock:
        for present, group in groupby(numbers, lambda number: (file, number) in _blocks):
            run = list(group)
            if not present:
                future: Future[list[bytes]] = Future()
                claimed.append((future, run))
                _blocks.update(((file, n), (future, n - run[0])) for n in run)
        places = [_blocks[file, number] for number in numbers]
        for number in numbers:
            _blocks.move_to_end((file, number))
        while len(_blocks) > min([_CAPACITY, *_limits]) // BLOCK:
            _blocks.popitem(last=False)
    try:
        for future, run in claimed:
            data = fetch(run[0] * BLOCK, min((run[-1] + 1) * BLOCK, size))
            future.set_result([data[start : start + BLOCK] for start in range(0, len(data), BLOCK)])
    except BaseException as error:
        with _lock:
            for future, run in claimed:
                if not future.done():
                    future.set_exception(error)
                    for number in run:
                        _blocks.pop((file, number), None)
        raise
    return (future.result()[index] for future, index in places)
