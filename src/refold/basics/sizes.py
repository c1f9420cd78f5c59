"""Byte counts as people write and read them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from refold.basics.errors import RefoldError

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_BITS = re.compile(r"\s*(\d+(?:\.\d+)?)\s*bpw\s*", re.IGNORECASE)
SIZE_IN_NAMES = r"\d+(?:\.\d+)?(?i:[kmgt]i?b|bpw)"
_LEAST_LIMIT = 100  # bytes; less is bits per weight or gigabytes, with the unit left out


class SizeLimit(NamedTuple):
    """A number of bytes, or of bits for each weight."""

    size: int = 0
    bits_per_weight: float = 0
    text: str = ""  # as it was typed, without spaces

    def bytes_for(self, parameters: int) -> int:
        return self.size or int(self.bits_per_weight * parameters / 8)


def parse_limits(limits: str | int | Iterable[str | int]) -> tuple[SizeLimit, ...]:
    """Return the sizes of a text such as `4GB,4.5bpw`, or of a list."""
    items = limits if isinstance(limits, Iterable) and not isinstance(limits, str) else [limits]
    texts = [text for item in items for text in str(item).split(",") if text.strip()]
    return tuple(dict.fromkeys(map(_parse_limit, texts or [","])))


def _parse_limit(limit: str) -> SizeLimit:
    text = "".join(limit.split())
    if bits := _BITS.fullmatch(limit):
        return SizeLimit(bits_per_weight=float(bits[1]), text=text)
    match = _SIZE.fullmatch(limit)
    if not match or (not match[2] and float(match[1]) < _LEAST_LIMIT):
        raise RefoldError(f"--fit {limit}: write a size as 4GB or 3.5GiB, or else as 4.5bpw.")
    return SizeLimit(parse_size(limit), text=text)


def parse_size(size: str | int) -> int:
    match = _SIZE.fullmatch(str(size))
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = int(float(number) * (1024 if binary else 1000) ** power)
        if count > 0:
            return count
    raise RefoldError(f"{size!r} is not a size. Write it as 5GB, 500 MB or 2GiB.")


def format_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.2f} TB"
