"""Byte counts as people write and read them."""

import re

from refold.errors import RefoldError

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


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
