"""One rule of a precision map, and how it is written in YAML."""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from refold.basics import limits
from refold.basics.errors import RefoldError, listed
from refold.catalog import all_roles, is_role
from refold.tensors.codec import FLOATS, Codec, float_named
from refold.tensors.codecs.fp8 import BLOCK_FP8
from refold.tensors.codecs.ggml.types import BY_NAME
from refold.tensors.codecs.mlx.types import WIDTHS, form_named
from refold.tensors.codecs.ternary import METHODS, TQ_BLOCK, TQ_TYPES, ternary
from refold.tensors.tensor import Tensor

VERSION, MOST_RULES = 1, 10_000
EXPERTS, OTHER = "experts", "other"
KEEP, ESTIMATED, _ROW = "keep", "estimated", "row"
_KEYS = ("role", "group", "layers", "name", "type", "method", "group_size", "importance")
_TYPES: dict[str, Codec | None] = {
    KEEP: None,
    **{codec.name.lower(): codec for codec in FLOATS},
    "fp8": BLOCK_FP8,
    **{name.lower(): codec for name, codec in BY_NAME.items() if codec.quantized},
}
_OF_MLX = (*(f"q{bits}" for bits in WIDTHS), "mxfp8")  # that layout gives these their scales' type
_LAYERS = re.compile(r"(\d{1,9})(-(\d{1,9})?)?")
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Choice:
    codec: Codec | None  # None keeps the tensor's own
    method: str | None = None  # set for a ternary student
    group_size: int | None = None  # None is a whole row
    estimates_importance: bool = False

    def codec_for(self, tensor: Tensor) -> Codec:
        if self.codec and self.method:
            return ternary(self.codec, self.group_size or max(tensor.cols, 1), self.method)
        return self.codec or tensor.codec


@dataclass(frozen=True, eq=False)
class Rule:
    """A tensor must meet every test that is not empty, in one of the ways that it lists."""

    label: str
    roles: tuple[str, ...]
    groups: tuple[str, ...]
    layers: tuple[range, ...]
    names: tuple[re.Pattern[str], ...]
    choice: Choice


def parse_rule(number: int, written: object, file: str) -> Rule:
    where = f"{file}: rule {number}"
    if not isinstance(written, dict) or "type" not in written:
        raise RefoldError(f"{where} needs a type, as in `- {{group: experts, type: q4_k}}`.")
    if unknown := [key for key in written if key not in _KEYS]:
        raise RefoldError(f"{where} has {listed(unknown)}. A rule can have {listed(_KEYS, 9)}.")

    def each(
        key: str, parse: Callable[[str], _Item | None], allowed: str = ""
    ) -> tuple[_Item, ...]:
        if key not in written:
            return ()
        items = written[key] if isinstance(written[key], list) else [written[key]]
        parsed = [parse(str(item)) if type(item) in (str, int) else None for item in items]
        good = tuple(item for item in parsed if item is not None)
        if not good or len(good) < len(items):
            allowed = allowed or listed(all_roles(), 40)  # which takes long to find
            raise RefoldError(f"{where}: `{key}` takes {allowed}, or a list of those.")
        return good

    roles = each("role", lambda role: role if is_role(role) else None)
    groups = each("group", {EXPERTS: EXPERTS, OTHER: OTHER}.get, f"{EXPERTS} or {OTHER}")
    layers = each("layers", _layers, "a layer such as 3, a range such as 0-7, an open one (8-)")
    names = each("name", lambda glob: re.compile(fnmatch.translate(glob)), "a glob in quotes")
    choice = _choice(written, where)
    tests = ", ".join(f"{key}: {written[key]}" for key in _KEYS[:5] if key in written)
    return Rule(f"rule {number} ({tests:.200})", roles, groups, layers, names, choice)


def _layers(text: str) -> range | None:
    match = _LAYERS.fullmatch(text.replace(" ", ""))
    if not match:
        return None
    last = match[3] or (limits.LAYERS if match[2] else match[1])
    return range(int(match[1]), int(last) + 1) or None


def _choice(written: dict[str, Any], where: str) -> Choice:
    name = written["type"].lower() if isinstance(written["type"], str) else ""
    codec = (
        _TYPES.get(name)
        or float_named(name)
        or (Codec(name.upper(), 0) if form_named(name) else None)
    )
    if codec is None and name != KEEP:
        raise RefoldError(
            f"{where}: {name or 'that':.60} is not a type. "
            f"Choose from {listed([*_TYPES, *_OF_MLX], 50)}. A mix such as q4_k_m goes in --quant."
        )
    if written.get("importance", ESTIMATED) != ESTIMATED:
        raise RefoldError(f"{where}: `importance` can only be `{ESTIMATED}`.")
    if "method" not in written and "group_size" not in written:
        return Choice(codec, estimates_importance="importance" in written)
    if codec not in TQ_TYPES:
        raise RefoldError(
            f"{where}: `method` and `group_size` go with the type tq1_0 or tq2_0. "
            "An MLX type has its group size in its name, as in q4g32."
        )
    method, size = written.get("method", METHODS[0]), written.get("group_size", TQ_BLOCK)
    if method not in METHODS:
        raise RefoldError(f"{where}: `method` is {' or '.join(METHODS)}.")
    if size != _ROW and not (type(size) is int and 0 < size < 2**31):
        raise RefoldError(f"{where}: `group_size` is a number of values, such as 128, or `{_ROW}`.")
    return Choice(codec, method, None if size == _ROW else size)
