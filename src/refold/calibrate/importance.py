"""What the worker measures of each weight's columns, in the names and order of a target."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from refold.calibrate.subject import StartStep, Subject
from refold.calibrate.tracing import UNKNOWN, Placement, places_in, trace
from refold.containers.imatrix import Activations
from refold.engines.channel import Message
from refold.layouts.common.layout import Layout
from refold.model.job import Job
from refold.model.model import Model
from refold.pipeline.translation import Translation
from refold.tensors.index import Array
from refold.tensors.leaves import InMemory
from refold.tensors.tensor import Tensor

_FLOOR = 0.1  # of the mean, for the columns and experts that a short text happens not to use


class Gatherer:
    """Adds up numbers for the columns of stored tensors, with a row for each matrix of a stack."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self.sums: dict[str, Array] = {}
        self.counts: dict[str, Array] = {}
        self._holders = defaultdict[int, list[str]](list)
        for name, tensor in tensors.items():
            if len(tensor.shape) > 1 and tensor.size:
                firsts = np.arange(0, tensor.rows, tensor.shape[-2])
                for role in np.unique(trace(tensor, firsts, firsts * 0)[0]).tolist():
                    self._holders[role].append(name)
        self._placement = lru_cache(8)(lambda name: Placement.of(tensors[name]))

    def add_squares(self, weight: Placement, sums: Array, tokens: int) -> None:
        """Add to the matrices that begin with a row of this weight. Joined roles share inputs."""
        for name, rows, own_cols in self._holders_of(weight):
            bands, within = np.divmod(rows[rows != UNKNOWN], self.tensors[name].shape[-2])
            self._sums_of(name)[bands[within == 0]] += sums[own_cols]
            counts = self.counts.setdefault(name, np.zeros(len(self.sums[name]), np.float32))
            counts[bands[within == 0]] += tokens

    def add_shares(self, weight: Placement, sums: Array, shares: Array) -> None:
        """Add to each matrix the part of `sums` that its rows have."""
        for name, rows, own_cols in self._holders_of(weight):
            total, held = self._sums_of(name), rows != UNKNOWN
            bands = np.bincount(
                rows[held] // self.tensors[name].shape[-2], shares[held], len(total)
            )
            total[bands > 0] += np.outer(bands[bands > 0], sums[own_cols])

    def _sums_of(self, name: str) -> Array:
        if name not in self.sums:
            tensor = self.tensors[name]
            self.sums[name] = np.zeros((tensor.rows // tensor.shape[-2], tensor.cols), np.float32)
        return self.sums[name]

    def _holders_of(self, weight: Placement) -> Iterator[tuple[str, Array, Array]]:
        """Yield a tensor's name, its row for each of the weight's, and the reverse for columns."""
        roles = np.unique(weight.roles).tolist()
        for name in dict.fromkeys(name for role in roles for name in self._holders[role]):
            if placement := self._placement(name):
                own_cols = places_in(weight.cols, placement.cols)
                if UNKNOWN not in own_cols:
                    yield name, placement.rows_holding(weight.roles, weight.rows), own_cols

    def turned(self) -> Iterator[str]:
        """Yield the tensors whose engine multiplies them from the other side than transformers."""
        names = (name for role, names in self._holders.items() if role != UNKNOWN for name in names)
        yield from (name for name in dict.fromkeys(names) if not self._placement(name))


def collect_importance(
    subject: Subject, gguf: Translation, folder: Path, start_step: StartStep
) -> tuple[dict[str, Activations], Message]:
    """Return the entries of an importance matrix, and the worker's result."""
    assert isinstance(gguf.content, Model)
    job = replace(gguf.job, notes=gguf.job.notes.blank())
    gatherer = Gatherer(gguf.target.write(subject.marks.mark(gguf.content), job).ranks[0])

    def add(sums: Array, tokens: int, **edges: Array) -> None:
        if weight := subject.place(**edges):
            gatherer.add_squares(weight, sums, tokens)

    result = subject.run("importance", folder, start_step, {"squares": add})
    for name in gatherer.turned():  # even weights, which the smallest types need all the same
        tensor = gatherer.tensors[name]
        if len(tensor.shape) == 3 and name.endswith(".weight") and "conv" not in name:
            gatherer.sums[name] = np.ones((tensor.shape[0], tensor.cols), np.float32)
            gatherer.counts[name] = np.ones(tensor.shape[0], np.float32)
    names = sorted(gatherer.sums)
    return {n: Activations(InMemory(gatherer.sums[n]), gatherer.counts[n]) for n in names}, result


def measure_sensitivity(
    subject: Subject, model: Model, target: Layout[Any], job: Job, start_step: StartStep
) -> dict[str, Tensor]:
    """Return the KL divergence that an error of 1 in one weight of each column would add."""
    plain = replace(job, precision=None, rounding=None, imatrix=None, notes=job.notes.blank())
    draft = target.write(subject.marks.mark(model), plain)
    gatherer = Gatherer(draft.typed or draft.ranks[0])

    def add(of_columns: Array, shares: Array, **edges: Array) -> None:
        if weight := subject.place(**edges):
            gatherer.add_shares(weight, of_columns, shares)

    with TemporaryDirectory(prefix="refold-fit-") as folder:
        work = Path(folder) / "worker"
        if not subject.run("sensitivity", work, start_step, {"sensitivity": add})["measured"]:
            text = "This model gives no gradients, so --fit chose by fixed factors."
            job.notes.add("info", f"{text} --imatrix improves that choice.")
            return {}
    return {
        name: InMemory((sums + _FLOOR * sums.mean()) / gatherer.tensors[name].shape[-2])
        for name, sums in gatherer.sums.items()
        if 0 < sums.mean() < np.inf
    }
