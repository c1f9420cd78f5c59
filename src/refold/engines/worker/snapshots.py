"""The hidden states between two layers, saved so that a killed job can carry on from there."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from refold.engines.worker.network import Network
from refold.engines.worker.runs import tensors_in
from refold.engines.worker.streams import Stream


class Snapshots:
    """Saves a layer's outputs now and then, and skips the layers up to the one saved earlier.

    A layer that shares a dict with others, such as of keys and values, passes on more than its
    outputs. Such a model gets no snapshots: it runs again from the start, with its rounded weights.
    """

    def __init__(self, network: Network, runs: Sequence[Stream]) -> None:
        self._network, self._runs = network, {run: number for number, run in enumerate(runs)}
        self._folder, self._interval = Path(network.task["snapshots"]), network.task["interval"]
        self.skipped: int = network.task["snapshot"]  # the last layer that is skipped, or -1
        self._due: dict[int, bool] = {}
        self._left = Counter[int]()  # how many runs have left each layer
        self._last, self._possible = time.monotonic(), True
        for run in runs:
            run.around_layer = self._call_layer

    def _call_layer(self, run: Stream, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if run.layer <= self.skipped:
            return self._load(run)
        outputs = forward(*args, **kwargs)
        self._possible &= _is_plain((*args, *kwargs.values(), outputs))
        if self._due.setdefault(run.layer, time.monotonic() - self._last >= self._interval):
            if self._possible:
                with _disable_current_modes():
                    for tensor in tensors_in((outputs,)):
                        self._network.swap.load(tensor)
                    torch.save(
                        tree_map_only(torch.Tensor, torch.clone, outputs),
                        self._file(run.layer, run),
                    )
            self._left[run.layer] += 1
            if self._left[run.layer] == len(self._runs):
                self._network.channel.ask("commit", snapshot=run.layer if self._possible else -1)
                self._last = time.monotonic()
        return outputs

    def _load(self, run: Stream) -> Any:
        """Should the model keep the outputs of an earlier layer for later, it gets NaNs."""
        file, device = self._file(self.skipped, run), self._network.device
        with _disable_current_modes():
            saved = torch.load(
                file, device if run.layer == self.skipped else "meta", weights_only=True
            )

        def restore(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_meta:
                return tensor.clone()  # which the swap can track
            filler = torch.nan if tensor.is_floating_point() else 0
            return torch.full((), filler, dtype=tensor.dtype, device=device).expand(tensor.shape)

        return tree_map_only(torch.Tensor, restore, saved)

    def _file(self, layer: int, run: Stream) -> Path:
        return self._folder / f"layer-{layer}-{self._runs[run]}"


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return bool(value or isinstance(value, tuple)) and all(map(_is_plain, value))
    return value is None or isinstance(value, torch.Tensor | bool | int | float | str)
