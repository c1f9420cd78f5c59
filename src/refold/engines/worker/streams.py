"""Runs of one batch through the source and through each output, kept comparable token by token."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from refold.engines.worker.lazy import Lazy, aten
from refold.engines.worker.network import Network
from refold.engines.worker.runs import Key, Product, Run, tensors_in

_SUMS = (aten.add.Tensor, aten.add_.Tensor)
_SCALINGS = (aten.mul.Tensor, aten.mul_.Tensor, aten.mul.Scalar)
_COPIES = (aten.clone.default, aten._to_copy.default)


def same_tensor(a: Any, b: torch.Tensor | None) -> bool:
    if not isinstance(a, torch.Tensor) or isinstance(a, Lazy) or b is None:
        return False
    alike = (a.numel(), a.storage_offset()) == (b.numel(), b.storage_offset())
    return alike and a.untyped_storage() is b.untyped_storage()


class Stream(Run):
    """A run that knows its residual stream: a layer's input, with whatever was added to it since.

    With a `leader`, it takes that run's choice of experts, so that an expert sees the same tokens
    in both. The leader must resume first.
    """

    def __init__(
        self,
        network: Network,
        ids: torch.Tensor,
        output: int | None = None,
        leader: Stream | None = None,
    ) -> None:
        super().__init__(network, ids, output)
        self.leader = leader
        self.residual: torch.Tensor | None = None
        self.around_layer: Callable[..., Any] | None = None
        self._choices: list[torch.Tensor] = []  # since it last resumed

    def resume(self, outputs: torch.Tensor | None) -> None:
        self._choices = []
        super().resume(outputs)

    def call_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.residual = next(tensors_in((*args, *kwargs.values())), None)
        if self.around_layer:
            return self.around_layer(self, forward, args, kwargs)
        return forward(*args, **kwargs)

    def dispatch(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().dispatch(operation, args, kwargs)
        if operation in _SUMS and any(same_tensor(each, self.residual) for each in args[:2]):
            self.residual = result
        if operation is aten.topk.default:
            turn = len(self._choices)
            self._choices.append(result[1].clone())
            led = self.leader._choices[turn:] if self.leader else []
            if led and led[0].shape == result[1].shape:
                return args[0].gather(args[2] if args[2:] else -1, led[0]), led[0].clone()
        return result


class Scout(Stream):
    """Finds the products whose outputs are added to the residual stream, and with what factor.

    Where two are added at once, as in a parallel block, the later one counts.
    """

    def __init__(self, network: Network, ids: torch.Tensor) -> None:
        super().__init__(network, ids)
        self.factors: dict[Key, float] = {}
        self._last: tuple[Key, float, torch.Tensor] | None = None  # what became of the last product

    def multiply(self, product: Product) -> torch.Tensor:
        outputs = super().multiply(product)
        self._last = product.key, 1.0, outputs
        return outputs

    def dispatch(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        residual, result = self.residual, super().dispatch(operation, args, kwargs)
        if self._last is None:
            return result
        key, factor, outputs = self._last
        if operation is aten.addmm.default and isinstance(args[-1], Lazy):
            self._last = key, factor, result
        elif any(same_tensor(each, outputs) for each in args[:2]):
            if operation in _SUMS and any(same_tensor(each, residual) for each in args[:2]):
                self.factors[key] = factor
            elif operation in _SCALINGS and isinstance(args[1], float | int) and args[1]:
                self._last = key, factor * args[1], result
            elif operation in (*_SUMS, *_COPIES):
                self._last = key, factor, result
        return result
