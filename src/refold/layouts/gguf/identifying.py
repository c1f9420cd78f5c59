"""Which family, with which head, llama.cpp runs a file as."""

from refold.catalog import families_called
from refold.containers.gguf.keys import ARCHITECTURE
from refold.containers.gguf.values import Metadata, scalar
from refold.model.rows import as_row
from refold.spellings import heads
from refold.spellings.gguf.architectures import (
    HEADLESS,
    Architecture,
    architectures_of,
    own_keys,
    shown_keys,
)
from refold.tensors.tensor import Tensors


def stored_architecture(metadata: Metadata, tensors: Tensors) -> Architecture | None:
    """Return the architecture that llama.cpp runs a file as; None if it is of no known family."""
    name, keys = str(scalar(metadata, ARCHITECTURE)), own_keys(metadata) | shown_keys(tensors)
    named = (
        a for family in families_called(name) for a in architectures_of(family) if a.name == name
    )
    found = next((architecture for architecture in named if architecture.claims(keys)), None)
    return found and _with_stored_head(found, metadata, tensors)


def _with_stored_head(
    plain: Architecture, metadata: Metadata, tensors: Tensors
) -> Architecture | None:
    if "cls.output.weight" in tensors and (ranking := plain.with_head(heads.SEQUENCE)):
        needed = heads.head_roles(ranking.family) & ranking.family.required_roles
        names = (name for name, row in ranking.table.items() if as_row(row).roles[0] in needed)
        return ranking if all(f"{name}.weight" in tensors for name in names) else None
    headless = plain.spelling.head == "none" or scalar(metadata, HEADLESS)
    return plain.with_head(heads.NONE) if headless else plain
