"""Running a table: stored tensors to a model, and a model to stored tensors."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from refold.basics.errors import RefoldError, listed
from refold.model.config import TIED
from refold.model.family import Family
from refold.model.mapping.ranks import Sharding, Split
from refold.model.mapping.slots import Slot, find_unplaced, slots
from refold.model.model import Model
from refold.model.roles import HEAD, Key
from refold.model.rows import Table, as_row, only, overlay
from refold.model.spelling import Spelling
from refold.model.traits import Trait, traits_by_name
from refold.tensors.codec import FLOATS
from refold.tensors.leaves import Zeros
from refold.tensors.tensor import Tensor

# The ends of the names of tensors that a loader works out from the config.
DERIVED_BUFFERS = (
    *("rotary_emb.inv_freq", "rope.freqs", "rotary_emb.cos_cached", "rotary_emb.sin_cached"),
    *(
        "rotary_pos_emb.inv_freq",
        ".masked_bias",
        ".position_ids",
        ".num_batches_tracked",
        ".attention_dists",
    ),
)
_BUFFERS = (*DERIVED_BUFFERS, ".attn.bias", ".attention.bias")  # masks, unless a row has the name
USUAL_SPLIT = Split()


@dataclass(frozen=True, slots=True)
class Entry:
    """A tensor on its way out, with the roles that it holds (none, if it travels by name)."""

    name: str
    tensor: Tensor
    keys: tuple[Key, ...] = ()
    role_traits: Trait | None = None

    @property
    def traits(self) -> Trait:
        known = self.role_traits
        return traits_by_name(self.name, self.tensor.shape) if known is None else known


class MisfitError(RefoldError):
    """The stored tensors are not those that the config implies. `diff` compares those that are."""

    def __init__(
        self,
        message: str,
        model: Model,
        found: Sequence[Slot],
        ranks: Sequence[Mapping[str, Tensor]],
        sharding: Sharding,
    ) -> None:
        super().__init__(message)
        self.model, self.found, self.ranks, self.sharding = model, found, ranks, sharding


def assemble(
    model: Model,
    table: Table,
    ranks: Sequence[Mapping[str, Tensor]],
    split: Split = USUAL_SPLIT,
    *,
    carry: bool = False,
) -> Model:
    """Return `model` with its tensors, of which none may be missing.

    A stored tensor that is neither a role's nor a known buffer is an error, or with `carry` joins
    the model's extras.
    """
    sharding = Sharding(split, model.geometry, len(ranks))
    found = slots(table, model.possible_keys(), sharding.geometry, model.layers)
    may_tie = model.geometry.get(HEAD) and (model.facts.get(TIED) or TIED in model.guessed)
    found = _drop_absent(found, ranks[0], bool(may_tie))
    if may_tie and not any(HEAD in slot.keys for slot in found):
        model = model.with_facts(tie_word_embeddings=True)
    _require_placed(model, found, set(model.implied_keys()), "This layout")
    names = {slot.name for slot in found}
    others = {name: tensor for name, tensor in ranks[0].items() if name not in names}
    buffers = {name: tensor for name, tensor in others.items() if name.endswith(_BUFFERS)}
    try:
        for number, stored in enumerate(ranks):
            where = f"Rank {number}" if len(ranks) > 1 else "The checkpoint"
            _account(model, found, names, stored, where, carry and len(ranks) == 1)
        shares = [
            {key: part for slot in found for key, part in slot.read(stored[slot.name]).items()}
            for stored in ranks
        ]
    except RefoldError as error:
        raise MisfitError(str(error), model, found, ranks, sharding) from None
    for slot, stored in product(found, ranks):
        codec = stored[slot.name].codec
        if not (codec.quantized or codec in FLOATS or Trait.INDICES in slot.traits):
            raise RefoldError(
                f"{slot.name} is {codec.name}, which needs scales, but the config names no "
                "quantization that refold knows."
            )
    strays = {model.stored_name(name): t for name, t in others.items() if name not in buffers}
    return replace(
        model,
        tensors=sharding.join(shares),
        table=table,
        buffers=buffers,
        extras=model.extras | strays,
        strays=tuple(strays),
    )


def _drop_absent(found: list[Slot], stored: Mapping[str, Tensor], may_tie: bool) -> list[Slot]:
    """Leave out what a checkpoint may lack, and does. MTP layers go together."""
    has_mtp = any(slot.name in stored for slot in found if Trait.MTP in slot.traits)
    dispensable = Trait.OPTIONAL if has_mtp else Trait.OPTIONAL | Trait.MTP
    return [
        slot
        for slot in found
        if slot.name in stored
        or not (slot.traits & dispensable or (may_tie and slot.keys == (HEAD,)))
    ]


def _account(
    model: Model,
    found: Sequence[Slot],
    names: set[str],
    stored: Mapping[str, Tensor],
    where: str,
    carry: bool,
) -> None:
    kind = f"a {model.known_family.name} model of this config"
    problems = []
    if missing := [slot.name for slot in found if slot.name not in stored]:
        problems.append(f"{where} lacks {listed(missing)}, which {kind} has.")
    unknown = [n for n in stored if n not in names and not n.endswith(_BUFFERS)]
    if unknown and (missing or not carry):
        problems.append(f"{where} holds {listed(unknown)}, which {kind} does not have.")
    if problems:
        raise RefoldError("\n".join([*problems, "Check the config, or override it with --set."]))


def best_table(model: Model, tables: Sequence[Table], stored: Mapping[str, object]) -> int:
    """Return the number of the first table that finds the most roles, and then the most shapes."""
    if len(tables) == 1:
        return 0
    geometry = model.geometry
    # One layer of each kind is enough, and a mixture has 100,000 tensors.
    kinds = {frozenset(roles): layer for layer, roles in reversed([*geometry.by_layer.items()])}
    keys = [key for key in geometry.keys() if key.layer in kinds.values()]  # noqa: SIM118

    def fit(number: int) -> tuple[int, int]:
        found = [s for s in slots(tables[number], keys, geometry, model.layers) if s.name in stored]
        shaped = (s for s in found if getattr(stored[s.name], "shape", None) == s.shape)
        return sum(len(slot.keys) for slot in found), sum(len(slot.keys) for slot in shaped)

    return max(range(len(tables)), key=fit)


def table_among(model: Model, spelling: Spelling, stored: Mapping[str, object]) -> Table:
    """Return a spelling's table, with each set of older rows that these tensors fit better."""
    table = only(spelling.rows, model.known_family.roles)
    for older in spelling.older:
        tables = [table, overlay(table, only(older, model.known_family.roles))]
        table = tables[best_table(model, tables, stored)]
    return table


def disassemble(
    model: Model, table: Table, layout: str, split: Split = USUAL_SPLIT, ranks: int = 1
) -> list[list[Entry]]:
    """Return each rank's tensors, still in the types that they came in."""
    tensors = model.tensors | _stand_ins(model, table)
    sharding = Sharding(split, model.geometry, ranks)
    found = slots(table, tensors, sharding.geometry, model.layers)
    _require_placed(model, found, set(model.tensors), f"The {layout} layout")
    shares = (sharding.cut(tensors, rank) for rank in range(ranks))
    return [[Entry(s.name, s.write(share), s.keys, s.traits) for s in found] for share in shares]


def _stand_ins(model: Model, table: Table) -> dict[Key, Tensor]:
    """Zeros for an auxiliary role that the model has lost, where a row joins it to another."""
    joined = {role for row in map(as_row, table.values()) if row.roles[1:] for role in row.roles}
    lost = joined & model.known_family.roles_with(Trait.AUXILIARY)
    keys = (key for key in model.possible_keys() if key.role in lost) if lost else ()
    return {k: Zeros(model.geometry.shape(k), model.dtype) for k in keys if k not in model.tensors}


def with_the_rest(entries: Sequence[Entry], model: Model, copying: bool) -> list[Entry]:
    """Add the wrapper's prefix and the tensors that travel by name. A copy keeps its buffers."""
    buffers = [Entry(name, tensor) for name, tensor in model.buffers.items() if copying]
    inner = [*entries, *buffers]
    if model.wrapper:
        inner = [replace(entry, name=model.stored_name(entry.name)) for entry in inner]
    return [*inner, *(Entry(name, tensor) for name, tensor in model.extras.items())]


def _require_placed(model: Model, found: Sequence[Slot], keys: set[Key], layout: str) -> None:
    if lost := find_unplaced(found, keys):
        raise RefoldError(f"{layout} has no place for {listed(sorted(map(str, lost)), 3)}.")
    names = Counter(slot.name for slot in found)
    if twice := [name for name, count in names.items() if count > 1]:
        raise RefoldError(f"{layout} gives two tensors the name {listed(twice, 3)}.")
    reorders = any(slot.row.order and Trait.ROTARY in slot.traits for slot in found)
    if reorders and model.maths.get("partial_rotary_factor", 1) != 1:
        raise RefoldError(
            f"{layout} reorders rotary pairs, and this model rotates only part of a head."
        )


def require_roles_only(model: Model, layout: str) -> Family:
    """Return the family, for a layout that has no place for a tensor without a role."""
    family = model.known_family
    if towers := model.towers:
        raise RefoldError(
            f"The {layout} layout cannot hold this multimodal model's other towers "
            f"({listed(towers, 2)}). Give --text-only to convert the language model alone."
        )
    require_no_strays(model, model.extras, layout)
    return family


def require_no_strays(model: Model, names: Collection[str], layout: str) -> None:
    if names:
        raise RefoldError(
            f"The checkpoint holds {listed(names)}, which a {model.known_family.name} model of "
            f"this config does not have, so the {layout} layout has no place for it.\n"
            "Check the config, override it with --set, or leave such tensors out with --drop."
        )
