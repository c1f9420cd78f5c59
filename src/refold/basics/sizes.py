"""Byte counts as people write and read them."""

import re
from typing import NamedTuple

from refold.basics.errors import RefoldError

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_BITS = re.compile(r"\s*(\d+(?:\.\d+)?)\s*bpw\s*", re.IGNORECASE)
_LEAST_LIMIT = 100  # bytes; less is bits per weight or gigabytes, with the unit left out


class SizeLimit(NamedTuple):
    """A number of bytes, or of bits for each weight."""

    size: int = 0
    bits_per_weight: float = 0

    def bytes_for(self, parameters: int) -> int:
        return self.size or int(self.bits_per_weight * parameters / 8)


def parse_limit(limit: str | int) -> SizeLimit:
    if bits := _BITS.fullmatch(str(limit)):
        return SizeLimit(bits_per_weight=float(bits[1]))
    match = _SIZE.fullmatch(str(limit))
    if not match or (not match[2] and float(match[1]) < _LEAST_LIMIT):
        raise RefoldError(f"--fit {limit}: write a size as 4GB or 3.5GiB, or else as 4.5bpw.")
    return SizeLimit(parse_size(limit))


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
