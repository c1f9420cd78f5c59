"""Batches that go through the model side by side, each waiting before every product with a weight.

A batch runs the model's own `forward` in a thread, and only one thread runs at a time. So a weight
is loaded once for all batches, and may be rounded in the light of all its inputs.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from refold.engines.worker.lazy import Lazy, Read, aten, operate
from refold.engines.worker.network import Network
from refold.engines.worker.refusal import RefusalError

Key = tuple[int, ...]  # of a product
BAND = 2**24  # weights that are handled at once where a matrix need not be whole
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_current = threading.local()


@dataclass(eq=False)
class Product:
    """`inputs @ weight.T`, which a run waits to be given."""

    weight: Lazy  # outputs by inputs
    inputs: torch.Tensor  # a row for each token

    @cached_property
    def key(self) -> Key:
        """Equal for products with the same weight: its shape, after where its corners lie."""
        rows, cols = self.weight.shape
        corners = self.weight.locate(np.array([0, 0, rows - 1]), np.array([0, cols - 1, cols - 1]))
        return (*corners.T.ravel().tolist(), rows, cols)


class Interception(TorchDispatchMode):
    """Hands each product with a lazy weight to `multiply`. `read` gives the other weights."""

    def __init__(self, read: Read | None = None) -> None:
        super().__init__()
        self.read = read

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and importing the compiler takes seconds

    def multiply(self, product: Product) -> torch.Tensor:
        return multiply_in_bands(product, self.read)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        return self.dispatch(operation, args, kwargs or {})

    def dispatch(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not any(isinstance(each, Lazy) for each in tensors_in((*args, *kwargs.values()))):
            return operation(*args, **kwargs)
        lazy = [isinstance(each, Lazy) for each in args[-2:]]
        if operation not in _PRODUCTS or kwargs or sum(lazy) != 1 or not args[-2].numel():
            return operate(operation, args, kwargs, self.read)
        inputs, weight = args[-2:]
        if lazy[0] and operation is aten.addmm.default:
            return operate(operation, args, kwargs, self.read)
        if lazy[0]:  # `weight @ inputs`, as Mamba has it
            turned = Lazy(inputs.origin, inputs.twin.mT, inputs.device)
            return self.dispatch(operation, (weight.mT, turned), {}).mT.contiguous()
        if operation is not aten.bmm.default:
            outputs = self.multiply(Product(_transpose_weight(weight), inputs))
            bias = args[0].fetch(self.read) if isinstance(args[0], Lazy) else args[0]
            return outputs + bias if operation is aten.addmm.default else outputs
        if weight.stride(0) == 0:
            outputs = self.multiply(Product(_transpose_weight(weight, 0), inputs.flatten(0, 1)))
            return outputs.unflatten(0, inputs.shape[:2])
        each = [
            self.multiply(Product(_transpose_weight(weight, n), rows))
            for n, rows in enumerate(inputs)
        ]
        return self.dispatch(aten.stack.default, (each,), {})


def _transpose_weight(weight: Lazy, number: int | None = None) -> Lazy:
    twin = weight.twin if number is None else weight.twin[number]
    return Lazy(weight.origin, twin.T, weight.device)


def tensors_in(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def bands_of(weight: Lazy) -> list[slice]:
    step = max(1, BAND // weight.shape[1])
    return [slice(n, min(n + step, weight.shape[0])) for n in range(0, weight.shape[0], step)]


def multiply_in_bands(product: Product, read: Read | None) -> torch.Tensor:
    """Return the product without holding all of the weight, which for a head is large."""
    weight, inputs = product.weight, product.inputs
    outputs = inputs.new_empty(len(inputs), weight.shape[0])
    for band in bands_of(weight):
        outputs[:, band] = inputs @ weight.band(band.start, band.stop).fetch(read).T
    return outputs


class _StopError(BaseException):
    """Ends a run that is no longer needed."""


class Run(Interception):
    """One batch on its way through the source, or through one of the job's outputs."""

    def __init__(self, network: Network, ids: torch.Tensor, output: int | None = None) -> None:
        super().__init__(network.reader(output))
        self.network, self.ids, self.output = network, ids, output
        self.layer = -1  # the last that it entered
        self.product: Product | None = None  # what it waits for; None once it has ended
        self.result: Any = None  # of the model
        self._given: torch.Tensor | None = None
        self._failure: BaseException | None = None
        self._its_turn, self._callers_turn = threading.Semaphore(0), threading.Semaphore(0)

    def start(self) -> None:
        threading.Thread(target=self._forward, daemon=True).start()
        self._await()

    def resume(self, outputs: torch.Tensor | None) -> None:
        """Go on with this result of the product until the next. With None, end."""
        self.product, self._given = None, outputs
        del outputs
        self._its_turn.release()
        self._await()

    def inputs(self) -> torch.Tensor:
        """Return the inputs of the product that it waits for."""
        assert self.product
        return self.network.swap.load(self.product.inputs)

    def call_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    def multiply(self, product: Product) -> torch.Tensor:
        self.product = product
        self._callers_turn.release()
        self._its_turn.acquire()
        outputs, self._given = self._given, None
        if outputs is None:
            raise _StopError
        self.network.swap.track(outputs)
        return self.network.swap.load(outputs)

    def dispatch(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        swap, changes = self.network.swap, operation._schema.is_mutable
        for tensor in tensors_in((*args, *kwargs.values())):
            if not isinstance(tensor, Lazy):
                swap.load(tensor, to_change=changes)
        result = super().dispatch(operation, args, kwargs)
        for tensor in tensors_in((result,)):
            if not isinstance(tensor, Lazy):
                swap.track(tensor)
        return result

    def _await(self) -> None:
        self._callers_turn.acquire()
        if failure := self._failure:
            self._failure = None
            raise failure
        self.network.swap.trim()

    def _forward(self) -> None:
        _current.run = self
        try:
            with torch.no_grad(), self:
                self.result = self.network.model(input_ids=self.ids, use_cache=False)
        except _StopError:
            pass
        except BaseException as error:
            self._failure = error
        self._callers_turn.release()


@contextmanager
def wrapping_layers(network: Network, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have each layer call `wrapper(its forward, *args, **kwargs)` in place of that forward."""
    for layer in network.layers:
        layer.forward = partial(wrapper, layer.forward)
    try:
        yield
    finally:
        for layer in network.layers:
            del layer.forward


def _enter_layer(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _current.run.layer += 1
    return _current.run.call_layer(forward, *args, **kwargs)


@contextmanager
def running(
    network: Network, runs: Sequence[Run], label: str, first_layer: int = 0
) -> Iterator[Iterator[list[Any]]]:
    """Yield the steps: each is the runs that wait for one weight, and must resume them all."""
    places: dict[Key, float] = {}

    def place(run: Run) -> tuple[int, float]:
        """Runs part only at experts, which each takes in rising order and skips if unused."""
        assert run.product
        if (key := run.product.key) not in places:
            expert = network.expert_of(*key[:2])
            places[key] = math.inf if expert is None else expert
        return run.layer, places[key]

    def steps() -> Iterator[list[Any]]:
        for run in runs:
            run.start()
        while waiting := [run for run in runs if run.product]:
            first = min(waiting, key=place)
            key, done = first.product and first.product.key, max(first.layer - first_layer, 0)
            total = len(network.layers) - first_layer
            network.channel.ask("progress", step=label, done=done, total=total)
            yield [run for run in waiting if run.product and run.product.key == key]

    with wrapping_layers(network, _enter_layer):
        try:
            yield steps()
        finally:
            for run in runs:
                if run.product:
                    run.resume(None)


def resume_all(runs: Sequence[Run]) -> None:
    """Give their product to runs that wait for one weight of one model."""
    if runs and runs[0].product:
        weight = runs[0].product.weight.fetch(runs[0].read)
        for run in runs:
            run.resume(run.inputs() @ weight.T)


def require_finite(values: torch.Tensor, network: Network, weight: Lazy) -> None:
    if not values.isfinite().all():
        raise RefusalError(
            f"the inputs of {network.name_of(weight)} hold a NaN or an infinity. "
            "`refold inspect --check` shows whether a weight does."
        )


def describe(weight: Lazy) -> dict[str, Any]:
    """Return where a weight's first column, first row and last row are stored."""
    rows, cols = (np.arange(size) for size in weight.shape)
    return {
        "first_column": weight.locate(rows, rows * 0),
        "first_row": weight.locate(cols * 0, cols),
        "last_row": weight.locate(cols * 0 + rows[-1], cols),
    }
