"""The name of one fault."""

from typing import Literal, NamedTuple

Kind = Literal[
    "shape",
    "dtype",
    "transposed",
    "rotary-order",
    "row-order",
    "swapped",
    "offset",
    "scaled",
    "non-finite",
    "values",
]


class Finding(NamedTuple):
    kind: Kind
    detail: str
    other: str | None = None  # for `swapped`: the tensor of A that B holds here

    def with_drift(self) -> "Finding":
        """Return it for values that are only near those that they are traced to."""
        return self._replace(detail=f"{self.detail}, moved a little as by training".lstrip(", "))
