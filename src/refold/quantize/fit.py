"""`--fit`: each tensor's type, chosen so that the model is as good as it can be in a size.

It knows no target. A layout offers the types that each of its tensors may have.
"""

import glob
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from refold.basics.threads import ordered_map
from refold.model.job import Job, TypeRules
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.quantize.importance import Importance, estimated_importance
from refold.quantize.knapsack import Option
from refold.quantize.precision_rules import ESTIMATED, KEEP, VERSION
from refold.quantize.sampled_errors import sampled_errors
from refold.quantize.sensitivity import Sensitivity
from refold.tensors.codec import BlockCodec, Codec
from refold.tensors.leaves import stored_bytes
from refold.tensors.notes import Notes
from refold.tensors.scaled import scale_tensor
from refold.tensors.tensor import Tensor

# The types that an entry may have, given whether it has an importance. With none it is left alone.
Candidates = Callable[[Entry, bool], Sequence[Codec]]


class FitRules:
    """Stands in for a precision map: the user's rules first, and then the choice of `--fit`.

    It learns a target's tensors as the target asks for their types. Until there is a choice, it
    answers with the last candidate.
    """

    def __init__(self, model: Model, job: Job, candidates: Candidates) -> None:
        self.chosen: dict[str, Codec] = {}
        self.free: dict[str, Entry] = {}  # those that no rule of the user's takes
        self._seen: dict[str, Entry] = {}
        self._estimated: dict[str, Tensor] = {}  # the head's importance, if the matrix lacks it
        self._model, self._candidates = model, candidates
        self._users: TypeRules | None = job.precision
        self._importance = Importance(job.imatrix, model) if job.imatrix else None
        self._calibrated = job.rounding is not None

    def choose(self, entry: Entry) -> Codec | None:
        self._seen[entry.name] = entry
        if ruled := self._users and self._users.choose(entry):
            return ruled
        if entry.name not in self.chosen and (types := self._types(entry)):
            self.free[entry.name], self.chosen[entry.name] = entry, types[-1]
        return self.chosen.get(entry.name)

    def choose_fixed(self, entry: Entry, usual: Codec) -> Codec:
        return self._users.choose_fixed(entry, usual) if self._users else usual

    def estimates_importance(self, entry: Entry) -> bool:
        if entry.name in self.free:
            return entry.name in self._estimated
        return self._users is not None and self._users.estimates_importance(entry)

    def require_all_used(self, notes: Notes) -> None:
        if self._users:
            self._users.require_all_used(notes)

    def document(self) -> dict[str, Any]:
        """Return a precision map that makes the same choice."""
        names: dict[tuple[str, bool], list[str]] = {}
        for name, codec in self.chosen.items():
            kept = codec.quantized and codec == self.free[name].tensor.codec
            estimated = name in self._estimated and codec.uses_importance and not kept
            choice = (KEEP if kept else codec.name.lower(), estimated)
            names.setdefault(choice, []).append(glob.escape(name))
        rules = [
            {"type": kind, **({"importance": ESTIMATED} if estimated else {}), "name": globs}
            for (kind, estimated), globs in names.items()
        ]
        users = self._users.document()["rules"] if self._users else []
        return {"version": VERSION, "rules": [*users, *rules]}

    @property
    def size(self) -> int:
        """The bytes of the tensors that are free, in the types chosen so far."""
        return sum(_size(self.free[name].tensor, codec) for name, codec in self.chosen.items())

    def measure(
        self, measured: Mapping[str, Tensor], threads: int
    ) -> dict[str, dict[Codec, Option]]:
        """Return the size and the expected divergence of each free tensor in each type.

        `measured` is what calibration found. Fixed factors stand in for what it lacks.
        """
        sensitivity = Sensitivity(self._model, [*self._seen.values()], bool(self._importance))
        for name, entry in self.free.items():
            unknown = name not in measured and self._importance_of(entry) is None
            if unknown and sensitivity.is_head(entry):
                estimate = estimated_importance(self._model, entry.tensor.cols)
                self._estimated |= {} if estimate is None else {name: estimate}

        def options(entry: Entry) -> dict[Codec, Option]:
            importance = self._estimated.get(entry.name, self._importance_of(entry))
            if costs := measured.get(entry.name):
                mean = float(costs.array().mean())  # the encoders expect weights of about 1
                errors = sampled_errors(entry, self._types(entry), scale_tensor(costs, 1 / mean))
                weight = mean * entry.tensor.rows
            else:
                errors = sampled_errors(entry, self._types(entry), importance)
                weight = sensitivity.of(entry, errors)
            return {
                codec: Option(_size(entry.tensor, codec), weight * noise)
                for codec, noise in errors.noise.items()
            }

        return dict(zip(self.free, ordered_map(options, self.free.values(), threads), strict=True))

    def _importance_of(self, entry: Entry) -> Tensor | None:
        return self._importance.of(entry) if self._importance else None

    def _types(self, entry: Entry) -> Sequence[Codec]:
        weighted = self._calibrated or self._importance_of(entry) is not None
        return self._candidates(entry, weighted) if entry.tensor.size else ()


def _size(tensor: Tensor, codec: Codec) -> int:
    if not isinstance(codec, BlockCodec):
        return stored_bytes(tensor.shape, codec)
    planes = codec.planes.values()
    return sum(stored_bytes(p.shape(tensor.rows, tensor.cols), p.codec) for p in planes)
