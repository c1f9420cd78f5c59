"""Precision maps: ordered rules that choose a type for each tensor."""

from refold.errors import RefoldError
from refold.layouts.assembly import Entry
from refold.lazy.codec import Codec
from refold.storage.locate import Location


class PrecisionMap:
    def choose(self, entry: Entry) -> Codec | None:
        """The type of the first rule that matches; the tensor's own for `keep`."""
        raise NotImplementedError

    def require_all_used(self) -> None:
        raise NotImplementedError


def load_precision(location: Location) -> PrecisionMap:
    raise RefoldError("--precision is not available.")
