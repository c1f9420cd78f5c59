"""An importance matrix matched to one model: by GGUF names, and through them by roles."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from refold.basics.errors import RefoldError, listed
from refold.containers.imatrix import Imatrix, names_with_same_inputs
from refold.model.mapping.assembly import Entry
from refold.model.mapping.slots import Slot, slots
from refold.model.model import Model
from refold.model.roles import BIAS, HEAD, WEIGHT, Key
from refold.model.traits import layer_in_name
from refold.spellings.gguf.architectures import architectures_of
from refold.tensors import ops
from refold.tensors.codec import F32, DType
from refold.tensors.computed import Computed, shift
from refold.tensors.index import Array, Index, positions, simplify_index
from refold.tensors.tensor import Shape, Tensor

# Early matrices have a misshapen entry for the embedding, and a tied head is not always stored.
_ENDS = ("token_embd.weight", "output.weight")
_ANOTHER = "It was collected on another model, or on other layers of this one."


class Importance:
    """Refuse a matrix that cannot have been collected on this model."""

    def __init__(self, matrix: Imatrix, model: Model) -> None:
        self.matrix, self._slots = matrix, _gguf_slots(model, matrix)
        self._roles = model.tensors
        shapes = {name: tensor.shape for name, tensor in model.extras.items()}
        shapes |= {slot.name: slot.shape for slot in self._slots}
        self._require_same_tensors(shapes)
        found = {name: self._means(name, shape) for name, shape in shapes.items()}
        self._by_name = {name: means for name, means in found.items() if means is not None}

    def of(self, entry: Entry) -> Tensor | None:
        """Return a row of column weights for a matrix, or one for each expert of a stack."""
        if entry.name in self._by_name:
            return self._by_name[entry.name]
        # Roles that are joined in one tensor take the same input, so any of them will do.
        rows = {key.expert: self._by_key[key] for key in entry.keys if key in self._by_key}
        if not rows or rows.keys() != {key.expert for key in entry.keys}:
            return None
        role = self._roles.get(entry.keys[0], entry.tensor)
        if role.column_major != entry.tensor.column_major:  # its columns are the role's outputs
            return None
        joined = ops.concat(list(rows.values()), 0)
        return joined if joined.cols == entry.tensor.cols else None

    @cached_property
    def _by_key(self) -> dict[Key, Tensor]:
        """The weights take the way that the tensor would, in case a row reorders its inputs."""
        by_key = {}
        for slot in self._slots:
            if slot.is_linear and (means := self._by_name.get(slot.name)) is not None:
                times = slot.shape[-2]
                if means.rows > 1 and not slot.row.stacked:  # one role, with a row for each head
                    times *= means.rows
                    means = Computed((1, means.cols), F32, partial(_mean_row, means))
                spread = Computed(slot.shape, F32, partial(_repeat_rows, means, times))
                for key, tensor in slot.read(spread).items():
                    if not tensor.column_major:
                        by_key[key] = ops.take(ops.matrix(tensor), 0, range(1))
        return by_key

    def _means(self, name: str, shape: Shape) -> Tensor | None:
        activations = self.matrix.find(name)
        if activations is None or len(shape) < 2:
            return None
        bands, cols = math.prod(shape[:-2]), shape[-1]
        if activations.fits(bands, cols):
            return activations.means(cols)
        if name == _ENDS[0]:
            return None
        inputs = f"{bands} times {cols}" if bands > 1 else cols
        raise RefoldError(
            f"--imatrix {self.matrix.file}: has {activations.sums.size} values for {name}, "
            f"which has {inputs} inputs. {_ANOTHER}"
        )

    def _require_same_tensors(self, shapes: dict[str, Shape]) -> None:
        where, drafting = f"--imatrix {self.matrix.file}", mtp_layers(self.matrix.entries)
        names = [name for name in self.matrix.entries if layer_in_name(name) not in drafting]
        ours = {layer_in_name(name) for name in shapes if name.startswith("blk.")}
        if not ours and not any(name in shapes for name in names):
            raise RefoldError(
                f"{where}: names tensors as a GGUF does, and refold knows no such names for this "
                "model's architecture."
            )
        known = {*_ENDS, *(twin for name in shapes for twin in names_with_same_inputs(name))}
        strange = [name for name in names if name.endswith(".weight") and name not in known]
        if strange:
            raise RefoldError(
                f"{where}: has {listed(strange, 3)}, which this model does not. {_ANOTHER}"
            )
        unrun = mtp_layers(shapes)
        last = max((layer_in_name(name) or 0 for name in names), default=0)
        if (depth := max((layer or 0 for layer in ours - unrun), default=0)) > last:
            raise RefoldError(
                f"{where}: ends at layer {last}, and this model at layer {depth}. {_ANOTHER}"
            )


def mtp_layers(names: Iterable[str]) -> set[int]:
    """Return a GGUF's MTP layers, which llama-imatrix never runs."""
    return {layer for name in names if ".nextn." in name and (layer := layer_in_name(name))}


def first_layers(matrix: Imatrix, count: int) -> Imatrix:
    """Return the matrix without the entries of later layers, for a model that `--layers` cuts."""
    kept = {n: entry for n, entry in matrix.entries.items() if (layer_in_name(n) or 0) < count}
    return replace(matrix, entries=kept)


def estimated_importance(model: Model, cols: int) -> Tensor | None:
    """Return the mean square of each input of the head, as the last norm's weights suggest it.

    llama-imatrix collects nothing for a tied head, and by default nothing for another.
    """
    gain, bias = (
        model.tensors.get(Key("final_norm", part=part), model.extras.get(f"output_norm.{part}"))
        for part in (WEIGHT, BIAS)
    )
    if gain is None or gain.shape != (cols,):
        return None
    offset = model.family.norm_offset if model.family else 0
    return Computed((1, cols), F32, partial(_squares, shift(gain, offset), bias))


def _squares(gain: Tensor, bias: Tensor | None, rows: Index, cols: Index, dtype: DType) -> Array:
    parts = [part.read(range(1), cols, F32.dtype) for part in (gain, bias) if part is not None]
    squares = np.square(parts).sum(axis=0).repeat(len(rows), axis=0)
    return np.asarray(np.nan_to_num(squares, nan=1, posinf=1))


def _gguf_slots(model: Model, matrix: Imatrix) -> list[Slot]:
    architectures = architectures_of(model.family) if model.family else []
    if not architectures:
        return []
    architecture = next((each for each in architectures if each.suits(model)), architectures[0])
    table = architecture.table_for(matrix.entries, model)
    return slots(table, {*model.tensors, HEAD}, model.geometry, model.layers)


def _repeat_rows(means: Tensor, times: int, rows: Index, cols: Index, dtype: DType) -> Array:
    return means.read(simplify_index(positions(rows) // times), cols, dtype)


def _mean_row(means: Tensor, rows: Index, cols: Index, dtype: DType) -> Array:
    mean = means.read(range(means.rows), cols, F32.dtype).mean(axis=0, keepdims=True)
    return np.asarray(mean.repeat(len(rows), axis=0))
