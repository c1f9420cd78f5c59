"""Running a table: stored tensors to a model, and a model to stored tensors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from refold.errors import RefoldError, listed
from refold.lazy.codec import FLOATS
from refold.lazy.tensor import Tensor
from refold.mapping.ranks import Sharding, Split
from refold.mapping.slots import Slot, slots, unplaced
from refold.mapping.table import Table
from refold.model.config import TIED
from refold.model.family import Family
from refold.model.model import Model
from refold.model.roles import HEAD, Key

# Tensors that a loader works out from the config.
DERIVED_BUFFERS = (
    "rotary_emb.inv_freq",
    "rope.freqs",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
)
UNSPLIT = Split(axes=())


@dataclass(frozen=True, slots=True)
class Entry:
    """A tensor on its way out, with the roles that it holds (none, if it travels by name)."""

    name: str
    tensor: Tensor
    keys: tuple[Key, ...] = ()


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
    split: Split = UNSPLIT,
) -> Model:
    """`model` with its tensors. Each stored one is used or a known buffer; none is missing."""
    sharding = Sharding(split, model.geometry, len(ranks))
    keys = {*model.implied_keys(), HEAD}
    found = slots(table, keys, sharding.geometry, model.layers)
    if model.facts[TIED] or TIED in model.guessed:
        found = [slot for slot in found if slot.keys != (HEAD,) or slot.name in ranks[0]]
        if not any(HEAD in slot.keys for slot in found):
            model = model.with_facts(tie_word_embeddings=True)
            keys.remove(HEAD)
    _require_placed(model, found, keys, "This layout")
    names = {slot.name for slot in found}
    try:
        for number, stored in enumerate(ranks):
            where = f"Rank {number}" if len(ranks) > 1 else "The checkpoint"
            _account(model, found, names, stored, where)
        shares = [
            {key: part for slot in found for key, part in slot.read(stored[slot.name]).items()}
            for stored in ranks
        ]
    except RefoldError as error:
        raise MisfitError(str(error), model, found, ranks, sharding) from None
    for slot, stored in product(found, ranks):
        codec = stored[slot.name].codec
        if not codec.quantized and codec not in FLOATS:
            raise RefoldError(
                f"{slot.name} is {codec.name}, which needs scales, but the config names no "
                "quantization that refold knows."
            )
    tensors = sharding.join(shares)
    buffers = {name: tensor for name, tensor in ranks[0].items() if name not in names}
    return replace(model, tensors=tensors, buffers=buffers)


def _account(
    model: Model, found: Sequence[Slot], names: set[str], stored: Mapping[str, Tensor], where: str
) -> None:
    kind = f"a {model.known_family.name} model of this config"
    problems = []
    if missing := [slot.name for slot in found if slot.name not in stored]:
        problems.append(f"{where} lacks {listed(missing)}, which {kind} has.")
    if unknown := [n for n in stored if n not in names and not n.endswith(DERIVED_BUFFERS)]:
        problems.append(f"{where} holds {listed(unknown)}, which {kind} does not have.")
    if problems:
        raise RefoldError("\n".join([*problems, "Check the config, or override it with --set."]))


def disassemble(
    model: Model, table: Table, layout: str, split: Split = UNSPLIT, ranks: int = 1
) -> list[list[Entry]]:
    """Each rank's tensors, still in the types that they came in."""
    sharding = Sharding(split, model.geometry, ranks)
    found = slots(table, model.tensors, sharding.geometry, model.layers)
    _require_placed(model, found, set(model.tensors), f"The {layout} layout")
    shares = (sharding.cut(model.tensors, rank) for rank in range(ranks))
    return [[Entry(slot.name, slot.write(share), slot.keys) for slot in found] for share in shares]


def _require_placed(model: Model, found: Sequence[Slot], keys: set[Key], layout: str) -> None:
    if lost := unplaced(found, keys):
        raise RefoldError(f"{layout} has no place for {listed(sorted(map(str, lost)), 3)}.")
    names = Counter(slot.name for slot in found)
    if twice := [name for name, count in names.items() if count > 1]:
        raise RefoldError(f"{layout} gives two tensors the name {listed(twice, 3)}.")
    if model.maths["partial_rotary_factor"] != 1 and any("freq" in s.row.order for s in found):
        raise RefoldError(
            f"{layout} reorders rotary pairs, and this model rotates only part of a head."
        )


def require_roles_only(model: Model, layout: str) -> Family:
    """The family, for a layout that has no place for a tensor without a role."""
    family = model.known_family
    if model.wrapper:
        raise RefoldError(
            f"The {layout} layout cannot hold this multimodal model's other towers "
            f"({listed(model.extras, 2)}). Give --text-only to convert the language model alone."
        )
    if model.extras:
        raise RefoldError(f"The {layout} layout has no place for {listed(model.extras)}.")
    return family
