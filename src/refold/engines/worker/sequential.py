"""The task of `--calibrate`: have each weight rounded in turn, in the light of those before it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from refold.engines.channel import Message
from refold.engines.worker.correction import SourceProduct, Statistics
from refold.engines.worker.covariance import Covariance
from refold.engines.worker.network import Network
from refold.engines.worker.refusal import RefusalError
from refold.engines.worker.runs import (
    BAND,
    Key,
    Run,
    describe,
    multiply_in_bands,
    require_finite,
    resume_all,
    running,
)
from refold.engines.worker.snapshots import Snapshots
from refold.engines.worker.streams import Scout, Stream, same_tensor

_HELD_BACK = 16  # one sequence in so many weighs the corrections, and another judges the result
_FOR_A_TIED_HEAD = 4  # one sequence in so many goes through the source beforehand
_SCOUTED_TOKENS = 16
_LOGITS_AT_ONCE = 2**22


@dataclass
class _Output:
    """The runs through one of the job's outputs."""

    number: int
    fitting: list[Stream]
    weighing: list[Stream]
    judging: list[Stream]  # these choose their own experts, and influence nothing
    # Those of the last product, with its inputs, which the next one may share.
    last: tuple[Statistics, list[torch.Tensor]] | None = None

    @property
    def runs(self) -> list[Stream]:
        return [*self.fitting, *self.weighing, *self.judging]


def calibrate(network: Network) -> Message:
    sequences = network.sequences(least=_HELD_BACK // 2)
    places = np.arange(len(sequences))
    held = (
        (2 * np.arange(pairs := max(1, len(places) // _HELD_BACK)) + 1) * len(places) // pairs // 2
    )
    fitting = sequences[np.setdiff1d(places, [*held, *held - 1])]
    batches = (
        network.batches(fitting),
        network.batches(sequences[held - 1]),
        sequences[held].split(1),
    )
    residual_factors = _look_ahead(network, fitting)
    sources = [[Stream(network, ids) for ids in each] for each in batches]
    outputs = [
        _Output(
            number,
            [Stream(network, run.ids, number, run) for run in sources[0]],
            [Stream(network, run.ids, number, run) for run in sources[1]],
            [Stream(network, run.ids, number) for run in sources[2]],
        )
        for number in range(network.task["outputs"])
    ]
    leaders = [run for each in sources for run in each]
    runs = [*leaders, *(run for output in outputs for run in output.runs)]
    first = Snapshots(network, runs).skipped + 1
    with running(network, runs, "calibrating", first) as steps:
        for waiting in steps:
            lazy, key = waiting[0].product.weight, waiting[0].product.key
            source = SourceProduct(lazy, residual_factors.get(key), is_head=network.is_head(lazy))
            for output in outputs:
                _round(network, source, output, waiting)
            if network.is_head(lazy):
                _finish(waiting, [*sources[2], *(r for output in outputs for r in output.judging)])
                continue
            for run in filter(waiting.__contains__, leaders):
                run.resume(source.outputs(run, keep=False))
            del source
            for output in outputs:
                resume_all([run for run in output.runs if run in waiting])
    return {
        "tokens": sequences.numel(),
        "judged_tokens": sequences[held].numel(),
        "outputs": [_agreement(network, sources[2], output.judging) for output in outputs],
    }


def _look_ahead(network: Network, fitting: torch.Tensor) -> dict[Key, float]:
    """Run a little of the text through the source, and return the factors that `Scout` finds.

    A head that is also the embedding is needed first, so it is rounded by what the source gives it.
    """
    scout = Scout(network, fitting[:1, :_SCOUTED_TOKENS])
    tied = network.batches(fitting[::_FOR_A_TIED_HEAD]) if network.task["tied"] else ()
    with running(network, [scout, *(Run(network, ids) for ids in tied)], "looking ahead") as steps:
        for waiting in steps:
            lazy = waiting[0].product.weight
            require_finite(waiting[0].inputs(), network, lazy)
            if not network.is_head(lazy):
                resume_all(waiting)
                continue
            if tied:
                covariance = Covariance(lazy.shape[1], network.device)
                for run in waiting[1:]:
                    covariance.add(run.inputs())
                require_finite(covariance.diagonal, network, lazy)
                covariance.damp()
                for number in range(network.task["outputs"]):
                    for _ in range(
                        network.channel.ask("parts", output=number, **describe(lazy))["count"]
                    ):
                        _send_factor(network, covariance)
                        network.channel.ask("round")
            break
    return scout.factors


def _round(network: Network, source: SourceProduct, output: _Output, waiting: list[Stream]) -> None:
    """Have refold round the parts of a weight that it has not yet rounded for this output."""
    ask = network.channel.ask
    count = ask("parts", output=output.number, **describe(source.lazy))["count"]
    if not count:
        return
    statistics, share = _statistics(source, output, waiting), None
    for _ in range(count):
        rows = _send_factor(network, statistics.covariance)
        if share is None:
            share = statistics.share(source, [run for run in output.weighing if run in waiting])
        if not share:
            ask("round")
            continue
        for band in np.array_split(rows, -(-len(rows) * source.lazy.shape[1] // BAND)):
            correction = statistics.correction(source, band).mul_(share)
            ask("round", rows=band, correction=correction.cpu().numpy())


def _statistics(source: SourceProduct, output: _Output, waiting: list[Stream]) -> Statistics:
    """Return the statistics of a matrix's inputs.

    Those of the queries serve the keys and the values too, which take the same inputs.
    """
    runs = [run for run in output.fitting if run in waiting]
    inputs = [run.product.inputs for run in runs if run.product]
    last, output.last = output.last, None
    shared = last and len(last[1]) == len(inputs) > 0 and all(map(same_tensor, last[1], inputs))
    if last and shared and source.residual_factor is None:
        statistics = last[0]
    else:
        del last
        statistics = Statistics(source, runs)
    output.last = None if statistics.by_outputs else (statistics, inputs)
    return statistics


def _send_factor(network: Network, covariance: Covariance) -> Any:
    """Begin the next part of a weight, which has one type. Return its rows."""
    part = network.channel.ask("order", importance=covariance.diagonal.cpu().numpy())
    network.channel.ask("factor", upper=covariance.factor(part["order"]).T.cpu().numpy())
    return part["rows"]


def _finish(waiting: Sequence[Stream], judging: Sequence[Stream]) -> None:
    """Let the waiting runs end. Only those that judge the result need logits."""
    for run in waiting:
        if run not in judging:
            run.resume(None)
    for run in judging:
        if run in waiting and run.product:
            run.inputs()
            run.resume(multiply_in_bands(run.product, run.read))


def _agreement(network: Network, sources: Sequence[Run], runs: Sequence[Run]) -> Message:
    """Return the mean KL divergence, and how often the likeliest token is the same."""
    if network.model.get_output_embeddings() is None:
        return {"kl": None, "same_top": None}
    divergence, same, tokens = 0.0, 0, 0
    for pair in zip(sources, runs, strict=True):
        logits = [network.swap.load(run.result.logits).flatten(0, -2) for run in pair]
        step = max(1, _LOGITS_AT_ONCE // logits[0].shape[1])
        for theirs, ours in zip(*(each.split(step) for each in logits), strict=True):
            p, q = theirs.log_softmax(1), ours.log_softmax(1)
            divergence += float(torch.where(p == -torch.inf, 0, p.exp() * (p - q)).sum())
            same += int((p.argmax(1) == q.argmax(1)).sum())
            tokens += len(p)
        network.swap.trim()
    if not math.isfinite(divergence):
        raise RefusalError("the logits hold a NaN. Run `refold inspect --check`.")
    return {"kl": max(divergence, 0.0) / tokens, "same_top": same / tokens}
