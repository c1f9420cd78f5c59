"""Updates through a table: from a stored module's A and B to those of its roles, and back.

B, DoRA's magnitude and the bias follow the output axes, so the slot splits and joins them. A
follows the input axes. However the weight is stored, A is [rank, inputs].
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from refold.basics.errors import RefoldError, listed
from refold.model.adapter import Adapter, Target, Update, misfit
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.mapping.slots import Slot, slots
from refold.model.model import Model
from refold.model.roles import EMBED, HEAD, Key, length
from refold.model.rows import Table
from refold.quantize.policy import TypePolicy
from refold.tensors import ops
from refold.tensors.codec import BF16, F32, F64, FLOATS, DType
from refold.tensors.computed import CHUNK, Computed, same_values
from refold.tensors.index import Array, Index
from refold.tensors.leaves import Zeros
from refold.tensors.notes import Notes
from refold.tensors.tensor import Shape, Tensor, tiles

_SAVED_EMBEDDINGS = "saved_embeddings"
_Name = TypeVar("_Name")


def model_slots(table: Table, base: Model) -> list[Slot]:
    """Return every stored tensor that an adapter could change, a tied head included."""
    return slots(table, base.possible_keys(), base.geometry, base.layers)


def touched_slots(
    table: Table, base: Model, targets: Collection[Target], layout: str
) -> list[Slot]:
    """Return the slots that hold any of `targets`. Each target must have one."""
    found = [slot for slot in model_slots(table, base) if any(k in targets for k in slot.keys)]
    placed = {key for slot in found for key in slot.keys}
    if lost := [target for target in targets if target not in placed]:
        raise RefoldError(f"The {layout} layout has no place for an update of {listed(lost, 3)}.")
    return found


def weight_shape(slot: Slot) -> Shape:
    """[outputs, inputs], after the experts if the slot stacks them."""
    outputs = sum(length(axes.outputs) for axes in slot.axes)
    experts = slot.shape[:1] if slot.row.stacked else ()
    return (*experts, outputs, length(slot.axes[0].inputs))


def unfuse(slot: Slot, update: Update) -> dict[Key, Update]:
    """Return the update of each role, exactly. They share one A."""
    if not slot.is_linear:
        raise RefoldError(f"The adapter changes {slot.name}, which is no linear layer's weight.")
    if update.shape != weight_shape(slot):
        is_an_end = slot.keys in ((EMBED,), (HEAD,))
        raise RefoldError(misfit(slot.name, update.shape, weight_shape(slot), is_an_end))
    if slot.row.stacked:
        each = zip(_expert_slots(slot), unstack_update(update), strict=True)
        return {key: part for one, own in each for key, part in unfuse(one, own).items()}
    if update.by_columns:
        return {slot.keys[0]: update}
    update = replace(update, a=slot.role_inputs(update.a))
    vectors = (slot.split(v) if v else [None] * len(slot.keys) for v in _vectors(update))
    return {
        key: replace(update, b=b, magnitude=magnitude, bias=bias)
        for key, b, magnitude, bias in zip(slot.keys, slot.split(update.b), *vectors, strict=True)
    }


def fuse(slot: Slot, updates: Mapping[Target, Update], job: Job) -> Update:
    """Return one update for the slot, of which at least one role must have its own.

    Different A matrices are stacked, and each B gets its own columns, with zeros in the others.
    """
    if not slot.is_linear:
        raise RefoldError(
            f"{slot.name} is not stored as a plain matrix, so an adapter cannot update it. "
            "Merge the adapter with --lora instead."
        )
    if slot.row.stacked:
        return _fuse_experts(slot, updates, job)
    parts = [updates.get(key) for key in slot.keys]
    present = [part for part in parts if part]
    first = present[0]
    if len(parts) == 1 and (first.by_columns or not slot.row.order):
        return first
    distinct: list[Tensor] = []
    homes = [_place_among(distinct, part.a, job) if part else None for part in parts]
    scale = common_scale(present)
    blocks, magnitudes, biases = [], [], []
    for part, home, axes in zip(parts, homes, slot.axes, strict=True):
        outputs = length(axes.outputs)
        own = with_scale(part, scale, slot.name, job.notes) if part else None
        codec = (own or first).b.codec
        columns = [
            own.b if own and i == home else Zeros((outputs, a.rows), codec)
            for i, a in enumerate(distinct)
        ]
        blocks.append(ops.concat(columns, 1))
        magnitudes += [own.magnitude] if own and own.magnitude else []
        biases.append(own.bias if own and own.bias else Zeros((outputs,), codec))
    if 0 < len(magnitudes) < len(parts):
        raise RefoldError(
            f"{slot.name}: only some of its parts have DoRA's magnitude, so they cannot be fused. "
            "Merge the adapter with --lora instead."
        )
    a = ops.concat(distinct, 0)
    if len(distinct) > 1:
        text = f"Fused parts that have different A matrices, which is exact at rank {a.rows}"
        job.notes.add("info", text, slot.name)
    if len(present) < len(parts):
        job.notes.add("info", "Filled the parts that have no update with zeros", slot.name)
    magnitude = slot.join(magnitudes) if magnitudes else None
    bias = slot.join(biases) if any(part.bias for part in present) else None
    fused = replace(
        first, a=slot.stored_inputs(a), b=slot.join(blocks), magnitude=magnitude, bias=bias
    )
    return with_alpha_for(fused, scale)


def _place_among(distinct: list[Tensor], a: Tensor, job: Job) -> int:
    for i, other in enumerate(distinct):
        if other is a or (job.reads_values and same_values(other, a)):
            return i
    if distinct and not job.reads_values:
        job.notes.add("open", "Fused parts keep their rank if their A matrices are equal.")
    distinct.append(a)
    return len(distinct) - 1


def _expert_slots(slot: Slot) -> list[Slot]:
    row, width = replace(slot.row, stacked=False), len(slot.axes)
    starts = range(0, len(slot.keys), width)
    return [replace(slot, row=row, keys=slot.keys[i : i + width]) for i in starts]


def _fuse_experts(slot: Slot, updates: Mapping[Target, Update], job: Job) -> Update:
    experts = _expert_slots(slot)
    fused = {
        number: fuse(one, updates, job)
        for number, one in enumerate(experts)
        if any(key in updates for key in one.keys)
    }
    if any(vector for update in fused.values() for vector in _vectors(update)):
        raise RefoldError(f"{slot.name}: fused experts cannot hold DoRA or LoRA's bias.")
    rank, scale = max(u.rank for u in fused.values()), common_scale(fused.values())
    even = {
        n: with_rank(with_scale(u, scale, slot.name, job.notes), rank) for n, u in fused.items()
    }
    first = next(iter(even.values()))
    every = [even.get(number) or no_update(one, first) for number, one in enumerate(experts)]
    return replace(first, a=ops.stack([u.a for u in every]), b=ops.stack([u.b for u in every]))


def unstack_update(update: Update) -> list[Update]:
    """Return each expert's update."""
    factors = zip(ops.unstack(update.a), ops.unstack(update.b), strict=True)
    return [replace(update, a=a, b=b) for a, b in factors]


def no_update(slot: Slot, like: Update) -> Update:
    """Zeros of the rank, scale and types of `like`, for a format that wants every module."""
    *experts, outputs, inputs = weight_shape(slot)
    a = Zeros((*experts, like.rank, inputs), like.a.codec)
    return Update(a, Zeros((*experts, outputs, like.rank), like.b.codec), like.alpha, like.rslora)


def common_scale(updates: Collection[Update]) -> float:
    """Return the scale that most of them have, so that the fewest need changing."""
    return Counter(update.scale for update in updates).most_common(1)[0][0]


def with_scale(update: Update, scale: float, name: str, notes: Notes) -> Update:
    """Return the same update, with what `scale` leaves over folded into B."""
    factor = update.scale / scale
    if math.isclose(factor, 1, rel_tol=1e-12):
        return update
    notes.add("info", "Folded into B a scale that the target cannot state", name)
    bias = update.bias and _times(update.bias, factor)
    return with_alpha_for(replace(update, b=_times(update.b, factor), bias=bias), scale)


def with_rank(update: Update, rank: int) -> Update:
    """Return the same update, padded with zeros."""
    if rank == update.rank:
        return update
    if len(update.shape) == 3:
        each = [with_rank(one, rank) for one in unstack_update(update)]
        return replace(each[0], a=ops.stack([u.a for u in each]), b=ops.stack([u.b for u in each]))
    padded = replace(update, a=ops.pad(update.a, 0, rank), b=ops.pad(update.b, 1, rank))
    return with_alpha_for(padded, update.scale)


def with_one_rank(
    updates: Mapping[_Name, Update], notes: Notes, multiple: int = 1
) -> dict[_Name, Update]:
    """Return the updates with one rank and one alpha and no rsLoRA, as some formats need."""
    rank = multiple * -(-max(update.rank for update in updates.values()) // multiple)
    scale = common_scale(updates.values())
    even = {}
    for name, update in updates.items():
        if update.rank < rank:
            notes.add("info", f"Padded with zeros to rank {rank}, which is exact", str(name))
        padded = with_rank(with_scale(update, scale, str(name), notes), rank)
        even[name] = with_alpha_for(replace(padded, rslora=False), scale)
    return even


def without_frozen_copies(adapter: Adapter, job: Job) -> Adapter:
    """Leave out the base's own embedding and head, which PEFT saves beside their factors."""
    base = job.base.described if job.base else None
    if not base or not base.family or base.facts["vocab_size"] != adapter.base.facts["vocab_size"]:
        return adapter
    frozen = [key for key in (EMBED, HEAD) if key in adapter.saved and key in adapter.updates]
    loaded = job.base_with_weights() if frozen and job.reads_values else None
    own = loaded.with_head().tensors if loaded else {}
    for key in frozen:
        if not job.reads_values:
            job.notes.add("open", "Left out if they are the base's own frozen copy", str(key))
        elif key not in own:
            text = "--base has no weights that would show these to be its own. They were left out"
            job.notes.caveat(_SAVED_EMBEDDINGS, text, str(key))
        elif _same_but_for_rounding(own[key], adapter.saved[key]):
            job.notes.add("info", "Left out, since the base has them", str(key))
        else:
            text = (
                "The adapter was trained with other values than the base has, and the target "
                "cannot hold whole tensors. Merge it with --lora instead. This concerns"
            )
            job.notes.refuse(_SAVED_EMBEDDINGS, text, str(key))
    return replace(adapter, saved={k: t for k, t in adapter.saved.items() if k not in frozen})


def _same_but_for_rounding(ours: Tensor, theirs: Tensor) -> bool:
    """Return whether two tensors differ only as another type would make them."""

    def agree(a: Array, b: Array) -> bool:
        if not ours.codec.quantized:
            return np.allclose(a, b, 2**-7, 2**-23)
        # Rounding to two bits moves a row by a third of its length, and a fresh start by all.
        lengths = np.linalg.norm(b, axis=1)
        room = np.maximum(lengths / 2, lengths.mean() / 100)
        return bool(np.all(np.linalg.norm(a - b, axis=1) <= room))

    return ours.shape == theirs.shape and all(
        agree(ours.read(*tile, F32.dtype), theirs.read(*tile, F32.dtype))
        for tile in tiles(ours.rows, ours.cols, CHUNK)
    )


def require_plain(adapter: Adapter, layout: str) -> None:
    """Refuse all but A and B, for a format that holds only those and addresses them by role."""
    updates = adapter.updates
    beyond: dict[str, Sequence[Target]] = {
        "DoRA's magnitudes": [target for target, update in updates.items() if update.magnitude],
        "LoRA's biases": [target for target, update in updates.items() if update.bias],
        "whole tensors": list(adapter.saved),
        "trained tokens": list(adapter.tokens),
    }
    for what, targets in beyond.items():
        if targets:
            raise RefoldError(
                f"The {layout} layout cannot hold {what} ({listed(targets, 2)}). "
                "Merge the adapter with --lora instead."
            )
    require_base(adapter, f"the {layout} layout")


def require_base(adapter: Adapter, purpose: str) -> None:
    if adapter.base.family is not None:
        return
    if kind := adapter.base.config.get("model_type"):
        raise RefoldError(
            f"refold does not know the architecture {kind!r:.60}, which {purpose} needs: shapes "
            "do not show the order of rows. It can merge a PEFT adapter by name, with --lora."
        )
    named = adapter.description.get("base_model_name_or_path")
    raise RefoldError(
        f"The adapter does not state its model's facts, which {purpose} needs. Give the model, "
        f"or a folder with its config, with --base.{f' It names {named!r:.120}.' if named else ''}"
    )


def cast_factors(tensors: Mapping[str, Tensor], job: Job, layout: str) -> dict[str, Tensor]:
    """Cast the tensors to their output types. `--dtype` narrows F32 too, as adapters use it."""
    policy = TypePolicy(Model(None, {}), job, layout)
    return {
        name: policy.apply(Entry(name, t), job.options.dtype if t.codec in FLOATS else None)
        for name, t in tensors.items()
    }


def _vectors(update: Update) -> tuple[Tensor | None, Tensor | None]:
    return update.magnitude, update.bias


def with_alpha_for(update: Update, scale: float) -> Update:
    """Return the update with the alpha that gives this scale, as an int where it is one."""
    alpha = scale * (math.sqrt(update.rank) if update.rslora else update.rank)
    whole = round(alpha)
    return replace(update, alpha=whole if math.isclose(alpha, whole, rel_tol=1e-12) else alpha)


def _times(tensor: Tensor, factor: float) -> Tensor:
    """Multiply a tensor, in float32 unless the product is exact in its own type."""

    def compute(rows: Index, cols: Index, dtype: DType) -> Array:
        return tensor.read(rows, cols, F64.dtype) * np.float64(factor)

    exact = tensor.codec == F64 or (tensor.codec == BF16 and abs(math.frexp(factor)[0]) == 0.5)
    return Computed(tensor.shape, tensor.codec if exact else F32, compute)
