"""Small roles that a layout stores as other numbers, which no row can express."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from refold.model.config import Config
from refold.model.part import LAYER
from refold.tensors.index import Array


@dataclass(frozen=True)
class Recoding:
    """`encode` takes the facts and an array for each role, and returns one for each name.

    `decode` takes the facts and those, and returns roles that compute the same. Both work in
    float32 on whole arrays, while a job is planned.
    """

    roles: tuple[str, ...]
    names: tuple[str, ...] | Callable[[Config], Sequence[str]]  # with their suffixes
    encode: Callable[..., Sequence[Array]]
    decode: Callable[..., Sequence[Array]]
    loss: str = ""  # a sentence on what it changes, if `decode` does not give the same values back

    def stored_names(self, facts: Config) -> list[str]:
        """Return its names in the layer that these facts have."""
        names = self.names(facts) if callable(self.names) else self.names
        return [name.format(layer=facts[LAYER]) for name in names]
