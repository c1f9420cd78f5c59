"""Which tensor of one checkpoint answers to which of the other."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from refold.basics.errors import RefoldError
from refold.catalog.towers import plain_tower_name
from refold.compare.adapters import effects
from refold.compare.finding import Finding
from refold.compare.heads import module_tensors
from refold.compare.naming import Named, name_of
from refold.compare.pair import Pair
from refold.compare.side import Side
from refold.compare.tolerance import Tolerance
from refold.model.adapter import Adapter
from refold.model.family import LAYOUTS
from refold.model.mapping.assembly import DERIVED_BUFFERS
from refold.model.mapping.recoded import find_alike
from refold.model.mapping.slots import slots
from refold.model.model import Model
from refold.model.parts.decoder import NORMALIZED_HEAD
from refold.model.roles import EMBED, HEAD, WEIGHT, Key
from refold.model.traits import Trait, traits_by_name
from refold.pipeline.steps import bake_head
from refold.quantize.drift import drift, is_calibrated, typical_error
from refold.spellings.hf import hf_tables
from refold.tensors.computed import Cast, Replicated, Shifted
from refold.tensors.mapped import Mapped
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensor

Tolerate = Callable[[Tensor, Tensor, float], Tolerance]

_AUXILIARIES = {Trait.MTP: "MTP layers", Trait.AUXILIARY: "auxiliary tensors"}


@dataclass
class Alignment:
    pairs: list[Pair]
    only_in_a: list[str]
    only_in_b: list[str]
    # By name: what to say of a stored tensor whose shape is not the one that its config implies.
    # It is `transposed` if the pair holds it turned back, and that is all that is wrong.
    misshapen: dict[str, Finding] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # what is not compared, and why

    @property
    def names(self) -> list[str]:
        return [*(pair.name for pair in self.pairs), *self.only_in_a, *self.only_in_b]


def allow_for_calibration(tolerate: Tolerate, a: Side | None, b: Side) -> Tolerate:
    """Return `tolerate`, widened for the tensors of a side that says that it was calibrated."""
    typical = {
        place: typical_error((t.codec, t.size) for t in (*m.tensors.values(), *m.extras.values()))
        for place, side in enumerate((a, b))
        if side and isinstance(m := side.content, Model) and is_calibrated(m)
    }

    def widen(ours: Tensor, theirs: Tensor, offset: float) -> Tolerance:
        tolerance = tolerate(ours, theirs, offset)
        for place, error in typical.items():
            if (codec := (ours, theirs)[place].codec).quantized:
                tolerance = tolerance.allowing_drift(drift(codec, error), error)
        return tolerance

    return widen


def align(a: Side, b: Side, tolerate: Tolerate) -> Alignment:
    ours, theirs = a.content, b.content
    if isinstance(ours, Adapter) and isinstance(theirs, Adapter):
        # A product's rounding is not that of one type, even when A is the source of B.
        return pair_by_name(*effects(ours, theirs), Tolerance.between)
    if isinstance(ours, Adapter) or isinstance(theirs, Adapter):
        raise RefoldError(
            "One side is an adapter and the other a model. To compare a merge, make one with "
            "`refold convert BASE DST --lora ADAPTER`."
        )
    if not (ours.family and theirs.family):
        return pair_by_name(_by_name(ours, theirs.extras), _by_name(theirs, ours.extras), tolerate)
    if bool(ours.config.get(NORMALIZED_HEAD)) != bool(theirs.config.get(NORMALIZED_HEAD)):
        ours, theirs = (_bake_head(model) for model in (ours, theirs))
    keyed = [a.misshapen | ours.tensors, b.misshapen | theirs.tensors]
    left_out = _drop_one_sided_auxiliaries(keyed, (ours, theirs))
    left_out |= _drop_alike_when_recoded(keyed, (ours, theirs))
    if any(HEAD in tensors for tensors in keyed):
        for tensors, model in zip(keyed, (ours, theirs), strict=True):
            if model.facts.get("tie_word_embeddings") and EMBED in tensors:
                tensors.setdefault(HEAD, tensors[EMBED])
    names = {key: name_of(key, theirs) for key in keyed[1]}
    names |= {key: name_of(key, ours) for key in keyed[0]}
    named_a, named_b = (
        {**{names[key]: (t, key) for key, t in _in_order(tensors, model)}, **_extras(model, ours)}
        for tensors, model in zip(keyed, (ours, theirs), strict=True)
    )
    of_a, of_b = module_tensors(ours, theirs)
    offset = max(ours.known_family.norm_offset, theirs.known_family.norm_offset)
    alignment = pair_by_name({**named_a, **of_a}, {**named_b, **of_b}, tolerate, ours, offset)
    alignment.left_out = left_out
    for label, side, model, other in (("A", a, ours, b), ("B", b, theirs, a)):
        for key in side.misshapen.keys() - other.misshapen.keys():
            alignment.misshapen[names[key]] = Finding(
                "transposed" if key in model.tensors else "shape",
                f"{label} stores it as {list(side.misshapen[key].shape)}, against its config",
            )
    return alignment


def _drop_one_sided_auxiliaries(
    keyed: Sequence[dict[Key, Tensor]], models: Sequence[Model]
) -> dict[str, str]:
    """Remove what changes no logit, where the other side has none of it. Many layouts drop it."""
    left_out = {}
    for trait, what in _AUXILIARIES.items():
        held = [
            [key for key in tensors if trait in model.traits(key)]
            for tensors, model in zip(keyed, models, strict=True)
        ]
        for label, tensors, own, other in zip("AB", keyed, held, held[::-1], strict=True):
            if own and not other:
                left_out[what] = f"Only {label} has {what}, which change no logit."
                for key in own:
                    del tensors[key]
    return left_out


def _drop_alike_when_recoded(
    keyed: Sequence[dict[Key, Tensor]], models: Sequence[Model]
) -> dict[str, str]:
    """Remove the roles that differ only by what one side's layout makes of them."""
    left_out = {}
    for model in models:
        layout = model.origin.names
        for spelling in model.known_family.spellings(layout) if layout in LAYOUTS else ():
            for key in find_alike(spelling, model, *keyed):
                del keyed[0][key], keyed[1][key]
                left_out["recoded tensors"] = (
                    f"The {layout} layout stores some small tensors as other numbers. Those were "
                    "compared in that form, and agree."
                )
    return left_out


def pair_by_name(
    a: Named, b: Named, tolerate: Tolerate, model: Model | None = None, norm_offset: float = 0.0
) -> Alignment:
    """Pair by name. `model` is that of `a`, if its tensors have roles."""
    pairs, head_size = [], model.facts.get("head_dim") if model else None
    for name, (tensor, key) in a.items():
        if name in b:
            other = b[name][0]
            traits = model.traits(key) if model and key else traits_by_name(name, tensor.shape)
            is_norm = Trait.NORM in traits and key is not None and key.part == WEIGHT
            offset = max(norm_offset * is_norm, _offset(tensor), _offset(other))
            tolerance = tolerate(tensor, other, offset)
            pairs.append(Pair(name, tensor, other, tolerance, key, head_size, traits))
    return Alignment(pairs, [n for n in a if n not in b], [n for n in b if n not in a])


def _offset(norm: Tensor) -> float:
    """Return how far a layout moves a norm in storage, as Megatron may to centre it on zero."""
    norm = norm.copies[0] if isinstance(norm, Replicated) else norm
    if isinstance(norm.base if isinstance(norm, Cast) else norm, Mapped):
        return 1.0  # exp turns a relative error into an absolute one
    return abs(norm.amount) if isinstance(norm, Shifted) else 0.0


def _bake_head(model: Model) -> Model:
    return bake_head(model, Notes()) if {HEAD, EMBED} & model.tensors.keys() else model


def _in_order(tensors: dict[Key, Tensor], model: Model) -> list[tuple[Key, Tensor]]:
    """Return the tensors by layer, whatever order the layout reads them in."""

    def place(key: Key) -> int:
        return key.layer if key.layer is not None else -1 if key == EMBED else model.layers

    return [(key, tensors[key]) for key in sorted(tensors, key=place)]


def _extras(model: Model, like: Model | None = None) -> dict[str, tuple[Tensor, None]]:
    """Towers take the names that `like` has for them, since transformers has had several."""
    names = {plain_tower_name(name): name for name in like.towers} if like else {}
    own = {n: (t, None) for n, t in model.extras.items() if not n.endswith(DERIVED_BUFFERS)}
    moved = {name: names.get(plain_tower_name(name), name) for name in own}
    return (
        {moved[n]: item for n, item in own.items()} if len({*moved.values()}) == len(own) else own
    )


def _by_name(model: Model, wanted: Collection[str]) -> Named:
    """Return a model's tensors in the form of transformers that has most of the `wanted` names."""
    family = model.family
    if family is None:
        return _extras(model)
    if EMBED in model.tensors and name_of(HEAD, model) in wanted:
        model = model.with_head()
    forms = [
        {
            model.stored_name(slot.name): slot
            for slot in slots(table, model.tensors, model.geometry, model.layers)
        }
        for _, table in hf_tables(family)
    ]
    best = max(forms, key=lambda form: sum(name in wanted for name in form))
    stored = {name: (slot.write(model.tensors), None) for name, slot in best.items()}
    return stored | _extras(model)
