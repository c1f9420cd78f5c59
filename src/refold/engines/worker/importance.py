"""The task of `refold imatrix`: the sum of the squares of each input of each weight."""

import torch

from refold.engines.channel import Message
from refold.engines.worker.network import Network
from refold.engines.worker.runs import Run, describe, require_finite, running


def collect_importance(network: Network) -> Message:
    sequences = network.sequences()
    runs = [Run(network, ids) for ids in network.batches(sequences)]
    with running(network, runs, "collecting") as steps:
        for waiting in steps:
            lazy = waiting[0].product.weight
            weight = None if network.is_head(lazy) else lazy.fetch()
            sums, tokens = torch.zeros(lazy.shape[1], device=network.device), 0
            for run in waiting:
                inputs = run.inputs()
                sums += torch.linalg.vecdot(inputs, inputs, dim=0)
                tokens += count_tokens(inputs)
                outputs = None if weight is None else inputs @ weight.T
                del inputs
                run.resume(outputs)
            require_finite(sums, network, lazy)
            network.channel.ask("squares", sums=sums.cpu().numpy(), tokens=tokens, **describe(lazy))
    return {"chunks": len(sequences), "chunk_size": sequences.shape[1]}


def count_tokens(inputs: torch.Tensor) -> int:
    """Llama 4 gives every expert every token, as zeros unless it is routed there."""
    return len(inputs) - int(inputs[inputs[:, 0] == 0].eq(0).all(dim=1).sum())
