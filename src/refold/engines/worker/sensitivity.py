"""The task of `--fit` with `--calibrate`: how much an error in each weight moves the predictions.

Take a token's inputs `x`, and the gradient `g` that its outputs get from labels which the model
itself draws. A small error `E` then adds about `½ (gᵀ E x)²` to the KL divergence. Rounding errors
are independent, which leaves `½ Σ g_i² E_ij² x_j²`.
"""

from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointError, checkpoint

from refold.engines.channel import Message
from refold.engines.worker.lazy import Lazy
from refold.engines.worker.network import Network
from refold.engines.worker.runs import (
    Interception,
    Key,
    Product,
    describe,
    require_finite,
    wrapping_layers,
)

_TOKENS = 2048


def measure_sensitivity(network: Network) -> Message:
    if network.model.get_output_embeddings() is None:
        return {"measured": False}
    sequences, generator = network.sequences(), torch.Generator().manual_seed(0)
    sequences = sequences[:: -(-sequences.numel() // _TOKENS)]
    watcher = _Watcher(network, sequences.numel())
    with wrapping_layers(network, watcher.call_layer):
        for done, ids in enumerate(sequences.split(1)):
            network.channel.ask("progress", step="measuring", done=done, total=len(sequences))
            with torch.enable_grad(), watcher:
                with _Lookups(watcher):
                    logits = network.model(input_ids=ids, use_cache=False).logits
                try:
                    logits.backward(_gradient_of_drawn_labels(logits.detach(), generator))
                except CheckpointError:  # a layer keeps state, so it does not run twice alike
                    return {"measured": False}
            watcher.squares.clear()
    return {"measured": True}


def _gradient_of_drawn_labels(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    chances = logits.softmax(-1).nan_to_num_()
    draws = torch.rand((*logits.shape[:-1], 1), generator=generator).to(logits.device)
    labels = torch.searchsorted(chances.cumsum(-1), draws).clamp_(max=logits.shape[-1] - 1)
    return chances.scatter_add_(-1, labels, -torch.ones_like(draws))


class _Watcher(Interception):
    """The backward pass multiplies the gradients with the same weights, transposed."""

    def __init__(self, network: Network, tokens: int) -> None:
        super().__init__()
        self._network, self._tokens, self._keeps_inputs = network, tokens, True
        self.squares: dict[Key, torch.Tensor] = {}  # of the inputs whose gradients are due

    def call_layer(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """Keep only a layer's inputs, and run it again when its gradients are due."""
        self._keeps_inputs = False
        outputs = checkpoint(
            partial(forward, **kwargs), *args, use_reentrant=False, early_stop=False
        )
        self._keeps_inputs = True
        return outputs

    def multiply(self, product: Product) -> torch.Tensor:
        weight = product.weight
        forward = Product(Lazy(weight.origin, weight.twin.T, weight.device), product.inputs)
        tokens = len(product.inputs)  # ZAYA1 also multiplies a weight with one token of padding
        if (squares := self.squares.pop((*forward.key, tokens), None)) is not None:
            gradients = product.inputs.square()
            self.report(forward.weight, squares.sum(1) @ gradients, gradients.sum(1) @ squares)
        elif self._keeps_inputs:
            self.squares[*product.key, tokens] = product.inputs.square()
        else:
            require_finite(product.inputs, self._network, weight)
        return super().multiply(product)

    def report(self, weight: Lazy, of_rows: torch.Tensor, of_columns: torch.Tensor) -> None:
        """Send the divergence for an error of 1 in all of each column, and each row's share."""
        self._network.channel.ask(
            "sensitivity",
            of_columns=(of_columns / (2 * self._tokens)).cpu().numpy(),
            shares=(of_rows / of_rows.sum()).nan_to_num_().cpu().numpy(),
            **describe(weight),
        )


class _Lookups(TorchFunctionMode):
    """Gradients start at the rows that are looked up in a table, such as the embedding."""

    def __init__(self, watcher: _Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_function__(self, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is not torch.nn.functional.embedding or not isinstance(args[1], Lazy):
            return result

        def report(gradients: torch.Tensor) -> None:
            rows, where = args[0].flatten().unique(return_inverse=True)  # each has one error
            gradients = gradients.flatten(0, -2)
            sums = gradients.new_zeros(len(rows), gradients.shape[1]).index_add_(
                0, where, gradients
            )
            of_columns = sums.square().sum(0)
            self._watcher.report(args[1], torch.ones(len(args[1])), of_columns)

        result.requires_grad_().register_hook(report)
        return result.clone()  # which the model may change in place
