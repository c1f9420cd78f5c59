"""Which tensor of one checkpoint answers to which of the other."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from refold.comparison.adapters import effects
from refold.comparison.finding import Finding
from refold.comparison.naming import Named, name_of
from refold.comparison.pair import Pair
from refold.comparison.side import Side
from refold.comparison.tolerance import Tolerance
from refold.errors import RefoldError
from refold.families.common.wrappers import wrapped_name
from refold.job import Job
from refold.layouts.common.resolve_config import NORMALIZED_HEAD
from refold.lazy.computed import Replicated, Shifted
from refold.lazy.tensor import Tensor
from refold.mapping.assembly import DERIVED_BUFFERS
from refold.mapping.slots import slots
from refold.model.adapter import Adapter
from refold.model.model import Model
from refold.model.roles import EMBED, HEAD, NORM_ROLES, WEIGHT, Key
from refold.pipeline.ties_and_widening import bake_head

Tolerate = Callable[[Tensor, Tensor, float], Tolerance]


@dataclass
class Alignment:
    pairs: list[Pair]
    only_in_a: list[str]
    only_in_b: list[str]
    # By name: what to say of a stored tensor whose shape is not the one that its config implies.
    # It is `transposed` if the pair holds it turned back, and that is all that is wrong.
    misshapen: dict[str, Finding] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*(pair.name for pair in self.pairs), *self.only_in_a, *self.only_in_b]


def align(a: Side, b: Side, tolerate: Tolerate) -> Alignment:
    ours, theirs = a.content, b.content
    if isinstance(ours, Adapter) and isinstance(theirs, Adapter):
        # A product's rounding is not that of one type, even when A is the source of B.
        return paired(*effects(ours, theirs), Tolerance.between)
    if isinstance(ours, Adapter) or isinstance(theirs, Adapter):
        raise RefoldError(
            "One side is an adapter and the other a model. To compare a merge, make one with "
            "`refold convert BASE DST --lora ADAPTER`."
        )
    if not (ours.family and theirs.family):
        return paired(_by_name(ours, theirs.extras), _by_name(theirs, ours.extras), tolerate)
    if bool(ours.config.get(NORMALIZED_HEAD)) != bool(theirs.config.get(NORMALIZED_HEAD)):
        ours, theirs = (_baked(model) for model in (ours, theirs))
    keyed = [a.misshapen | ours.tensors, b.misshapen | theirs.tensors]
    if any(HEAD in tensors for tensors in keyed):
        for tensors, model in zip(keyed, (ours, theirs), strict=True):
            if model.facts["tie_word_embeddings"] and EMBED in tensors:
                tensors.setdefault(HEAD, tensors[EMBED])
    names = {key: name_of(key, theirs) for key in keyed[1]}
    names |= {key: name_of(key, ours) for key in keyed[0]}
    named_a, named_b = (
        {**{names[key]: (t, key) for key, t in _in_order(tensors, model)}, **_extras(model)}
        for tensors, model in zip(keyed, (ours, theirs), strict=True)
    )
    offset = max(ours.known_family.norm_offset, theirs.known_family.norm_offset)
    alignment = paired(named_a, named_b, tolerate, offset, ours.facts["head_dim"])
    for label, side, model, other in (("A", a, ours, b), ("B", b, theirs, a)):
        for key in side.misshapen.keys() - other.misshapen.keys():
            alignment.misshapen[names[key]] = Finding(
                "transposed" if key in model.tensors else "shape",
                f"{label} stores it as {list(side.misshapen[key].shape)}, against its config",
            )
    return alignment


def paired(
    a: Named, b: Named, tolerate: Tolerate, norm_offset: float = 0.0, head_size: int | None = None
) -> Alignment:
    pairs = []
    for name, (tensor, key) in a.items():
        if name in b:
            other = b[name][0]
            is_norm = key is not None and key.role in NORM_ROLES and key.part == WEIGHT
            offset = max(norm_offset, _offset(tensor), _offset(other)) if is_norm else 0.0
            tolerance = tolerate(tensor, other, offset)
            pairs.append(Pair(name, tensor, other, tolerance, key, head_size))
    return Alignment(pairs, [n for n in a if n not in b], [n for n in b if n not in a])


def _offset(norm: Tensor) -> float:
    """How far a layout moves a norm in storage, as Megatron may to centre it on zero."""
    norm = norm.copies[0] if isinstance(norm, Replicated) else norm
    return abs(norm.amount) if isinstance(norm, Shifted) else 0.0


def _baked(model: Model) -> Model:
    return bake_head(model, Job()) if {HEAD, EMBED} & model.tensors.keys() else model


def _in_order(tensors: dict[Key, Tensor], model: Model) -> list[tuple[Key, Tensor]]:
    """By layer, whatever order the layout reads them in."""

    def place(key: Key) -> int:
        return key.layer if key.layer is not None else -1 if key == EMBED else model.layers

    return [(key, tensors[key]) for key in sorted(tensors, key=place)]


def _extras(model: Model) -> dict[str, tuple[Tensor, None]]:
    return {
        name: (tensor, None)
        for name, tensor in model.extras.items()
        if not name.endswith(DERIVED_BUFFERS)
    }


def _by_name(model: Model, wanted: Collection[str]) -> Named:
    """A known model takes the form in transformers that has the most of the `wanted` names."""
    family = model.family
    if family is None:
        return _extras(model)
    if EMBED in model.tensors and name_of(HEAD, model) in wanted:
        model = model.with_head()
    forms = [
        {
            wrapped_name(slot.name, model.wrapper): slot
            for slot in slots(family.table(form), model.tensors, model.geometry, model.layers)
        }
        for form in family.expert_forms or [""]
    ]
    best = max(forms, key=lambda form: sum(name in wanted for name in form))
    stored = {name: (slot.write(model.tensors), None) for name, slot in best.items()}
    return stored | _extras(model)
