"""Checkpoints whose head is not the one that their config names."""

from dataclasses import replace

from refold.catalog.wrappers import is_wrapper
from refold.model.family import Family
from refold.model.mapping.assembly import MisfitError
from refold.model.model import Model
from refold.model.traits import Trait
from refold.spellings import heads


def _only_the_head_misfits(misfit: MisfitError) -> bool:
    stored, of_the_head = misfit.ranks[0], heads.head_roles(misfit.model.known_family)
    wrong = (s for s in misfit.found if s.name not in stored or stored[s.name].shape != s.shape)
    return all(slot.keys[0].role in of_the_head for slot in wrong)


def headless_family(misfit: MisfitError) -> Family | None:
    """Return the family without a head, if a language model was saved as its base model.

    Embedders often keep the class of the model that they began as. A decoder that has its usual
    names has rather lost its head.
    """
    model = misfit.model
    family = model.known_family
    of_the_head = (s for s in misfit.found if s.keys[0].role in heads.head_roles(family))
    has_some = any(s.name in misfit.ranks[0] for s in of_the_head if Trait.OPTIONAL not in s.traits)
    bare_names = model.wrapper and any(not new for _, new in model.wrapper.prefixes)
    if heads.ending_of(family) or has_some or not _only_the_head_misfits(misfit):
        return None
    if is_wrapper(model.origin.config):
        return None
    return heads.variant(family, heads.NONE) if bare_names or family.heads else None


def with_config_as_stated(assembled: Model, described: Model) -> Model:
    """Return a masked language model without the key for a tie that is its class's default."""
    if assembled.known_family.heads and described.facts == assembled.facts:
        return replace(assembled, config=described.config)
    return assembled


def may_be_other_code(misfit: MisfitError) -> bool:
    """Return whether a checkpoint may be whole, with a head or code of its own under a stock name.

    Reward models and encoders often are. A causal language model is held to its config.
    """
    family, config = misfit.model.known_family, misfit.model.origin.config or {}
    other_head = bool(family.head or family.heads)
    return other_head and ("auto_map" in config or _only_the_head_misfits(misfit))
