"""The tensors of waiting batches, which go to files when they take more memory than allowed."""

import ctypes
import sys
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch

_SMALLEST, _RETURNED_AT_ONCE = 2**18, 2**27  # bytes


@dataclass
class _Entry:
    storage: weakref.ref[Any]
    size: int
    file: Path | None = None  # if it holds the present values


class Swap:
    """A tensor that was put out keeps its identity, and has an empty storage until `load`."""

    def __init__(self, folder: Path, budget: int) -> None:
        self._folder, self._budget, self._names = folder, budget, count()
        self._entries: dict[int, _Entry] = {}
        self._resident: OrderedDict[int, int] = OrderedDict()  # sizes, the last used at the end
        self._freed = 0  # bytes, since memory was last given back

    def track(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        size, key = storage.nbytes(), id(storage)
        fit = size >= _SMALLEST and tensor.is_floating_point() and storage.resizable()
        if fit and key not in self._entries:
            self._entries[key] = _Entry(weakref.ref(storage, lambda _: self._forget(key)), size)
            self._resident[key] = size

    def load(self, tensor: torch.Tensor, *, to_change: bool = False) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if entry := self._entries.get(key := id(storage)):
            if key not in self._resident:
                assert entry.file
                storage.resize_(entry.size)
                on_cpu = storage.device.type == "cpu"
                host = storage if on_cpu else torch.UntypedStorage(entry.size)
                with entry.file.open("rb") as file:
                    if file.readinto(_bytes_of(host)) != entry.size:
                        raise OSError(0, "it was cut short", str(entry.file))
                if not on_cpu:
                    storage.copy_(host)
                self._resident[key] = entry.size
            self._resident.move_to_end(key)
            if to_change and entry.file:
                entry.file.unlink()
                entry.file = None
        return tensor

    def trim(self) -> None:
        """Batches take turns, so what was used last is needed last, and goes first."""
        while sum(list(self._resident.values())) > self._budget:
            entry = self._entries[self._resident.popitem()[0]]
            if (storage := entry.storage()) is None or not storage.resizable():
                continue
            if entry.file is None:
                entry.file = self._folder / f"swap-{next(self._names)}"
                host = storage.cpu()
                entry.file.write_bytes(_bytes_of(host))
            storage.resize_(0)
            self._freed += entry.size
        if self._freed >= _RETURNED_AT_ONCE:
            self._freed = 0
            _give_memory_back()

    def _forget(self, key: int) -> None:
        self._resident.pop(key, None)
        if file := self._entries.pop(key).file:
            file.unlink(missing_ok=True)


def _bytes_of(storage: Any) -> Any:
    """Not through NumPy, after which a storage could no longer be emptied."""
    return (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())


def _give_memory_back() -> None:
    """Have glibc return its free pages. It seldom reuses those of torch's aligned blocks."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)
