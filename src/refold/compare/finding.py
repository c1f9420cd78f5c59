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
