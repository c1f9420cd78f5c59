"""One output of a calibrated job: which of its tensors are claimed, and where each role lies."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from refold.calibrate.claims import Claim, Store
from refold.calibrate.subject import Subject
from refold.calibrate.tracing import UNKNOWN, Marked, Marks, Placement, Role, places_in, trace
from refold.layouts.common.layout import Layout
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.tensors.codec import BF16, F32, Codec
from refold.tensors.codecs.feedback.grids import grid_of
from refold.tensors.index import Array, Index, pick, positions, simplify_index
from refold.tensors.tensor import Tensor

_SAMPLED_ROWS = 4


class Claimant:
    """Takes over the tensors of a draft whose types can be rounded with feedback."""

    def __init__(self) -> None:
        self.store, self.claims = Store(), dict[str, Claim]()

    @property
    def has_claims(self) -> bool:
        return bool(self.claims)

    def claim(self, entry: Entry, codec: Codec, importance: Tensor | None) -> Tensor | None:
        grid = grid_of(codec, entry.tensor.cols) if entry.tensor.size else None
        if grid is None or entry.name in self.claims:  # a name stands for one claim
            return None
        self.claims[entry.name] = claim = Claim(entry, grid, importance, self.store)
        return claim.tensor()

    def blank(self) -> "Claimant":
        return Claimant()

    def measure(self, model: Model, target: Any, job: Job) -> Mapping[str, Tensor]:
        return {}


def trace_claims(model: Model, target: Layout[Any], job: Job, marks: Marks) -> dict[str, Tensor]:
    """Return the tensors that a job claims, made of marked roles and not yet rounded."""
    claimant = Claimant()
    target.write(marks.mark(model), replace(job, rounding=claimant, notes=job.notes.blank()))
    return {name: claim.entry.tensor for name, claim in claimant.claims.items()}


@dataclass(frozen=True)
class Part:
    """The rows of a weight of the worker's that lie in one claim."""

    claim: Claim
    own_rows: Array  # of the weight
    rows: Array  # of the claim, for each of those
    own_cols: Array  # of the weight, for each column of the claim
    factors: Array  # by which the claim's layout multiplies each row


class Output:
    def __init__(
        self,
        claims: Mapping[str, Claim],
        traced: Mapping[str, Tensor],
        subject: Subject,
        threads: int,
    ) -> None:
        self.claims, self._traced, self._threads = claims, traced, threads
        self.reached: set[str] = set()  # the claims of which the worker has had some rows rounded
        self.seen_unrounded: set[str] = set()  # those whose values the worker could not be given
        number_of, model = subject.marks.number_of, subject.model
        self._roles = {number_of(key): tensor for key, tensor in model.tensors.items()}
        self._roles |= {number_of(name): tensor for name, tensor in model.extras.items()}
        self._holders = defaultdict[int, list[str]](list)
        for name, claim in claims.items():
            roles: Sequence[Role] = claim.entry.keys or (name,)
            for role in roles:
                if name in traced and number_of(role) in self._roles:
                    self._holders[number_of(role)].append(name)
        self._placement = lru_cache(8)(lambda name: Placement.of(traced[name]))
        self._factor = lru_cache(1024)(self._find_factor)

    def parts_of(self, weight: Placement) -> Iterator[Part]:
        """Yield what is still to be rounded of a weight, where its inputs are a claim's too."""
        roles = np.unique(weight.roles).tolist()
        for name in dict.fromkeys(name for role in roles for name in self._holders[role]):
            claim = self.claims[name]
            if claim.finished or not (placement := self._placement(name)):
                continue
            rows = placement.rows_holding(weight.roles, weight.rows)
            own_cols, factors = places_in(weight.cols, placement.cols), np.zeros(len(rows), "f4")
            for role in roles:
                factors[weight.roles == role] = self._factor(name, role)
            own_rows = np.flatnonzero((rows != UNKNOWN) & (factors != 0) & claim.lacks(rows))
            if len(own_rows) and len(own_cols) == len(weight.cols) and UNKNOWN not in own_cols:
                yield Part(claim, own_rows, rows[own_rows], own_cols, factors[own_rows])

    def read_rounded(self, role: Marked, rows: Index, cols: Index) -> Array | None:
        """Return a role's values as this output will hold them, or None if it is not claimed."""
        for name in self._holders[role.number]:
            claim, placement = self.claims[name], self._placement(name)
            if placement is None:
                return pick(pick(self._scatter(name, role), 0, rows, 0), 1, cols, 0)
            wanted = positions(rows)
            own = placement.rows_holding(np.full_like(wanted, role.number), wanted)
            own_cols = places_in(placement.cols, positions(cols))
            if (factor := self._factor(name, role.number)) and min(own.min(), own_cols.min()) >= 0:
                values = pick(claim.read(own, self._threads), 1, simplify_index(own_cols), 0)
                return values if factor == 1 else values / np.float32(factor)
            self.seen_unrounded.add(name)
        return None

    def _scatter(self, name: str, role: Marked) -> Array:
        """Return a role that its claim holds in another form, such as transposed for each head."""
        tensor, values = self._traced[name], role.base.array(F32.dtype).reshape(role.rows, -1)
        roles, rows, cols = trace(tensor, *np.divmod(np.arange(tensor.size), tensor.cols))
        rounded = self.claims[name].read(np.arange(tensor.rows), self._threads).ravel()
        own = roles == role.number
        place = rows[own], cols[own]
        if own.any() and (factor := _ratio(tensor.array(F32.dtype).ravel()[own], values[place])):
            values[place] = rounded[own] / factor
        else:
            self.seen_unrounded.add(name)
        return values

    def _find_factor(self, name: str, role: int) -> float:
        """Return what a claim's layout multiplies a role by, or 0 if it does anything else."""
        placement, tensor = self._placement(name), self.claims[name].entry.tensor
        assert placement
        if not len(rows := np.flatnonzero(placement.roles == role)):
            return 0.0
        rows = rows[np.unique(np.linspace(0, len(rows) - 1, _SAMPLED_ROWS).astype(int))]
        source = self._roles[role]
        if placement.rows[rows].max() >= source.rows or placement.cols.max() >= source.cols:
            return 0.0
        theirs = source.read(simplify_index(placement.rows[rows]), range(source.cols), F32.dtype)
        ours = tensor.read(simplify_index(rows), range(tensor.cols), F32.dtype)
        return _ratio(ours.ravel(), theirs[:, placement.cols].ravel())


def _ratio(ours: Array, theirs: Array) -> float:
    """Return the factor between two arrays, up to a cast, or 0 if there is none."""
    ours, theirs = ours.astype(float), theirs.astype(float)
    for factor in (1.0, float(ours @ theirs / (theirs @ theirs or 1))):
        if np.linalg.norm(ours - factor * theirs) <= BF16.error * np.linalg.norm(ours):
            return factor
    return 0.0
