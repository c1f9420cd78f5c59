"""Text from a checkpoint, written into Markdown so that it stays text."""

import re

from refold.model.cards.names import HUB
from refold.storage.public_names import is_hub_name

# Words that no renderer takes for markup, an address or an emoji.
_INERT = re.compile(r"[^\W_](?:[^\W_]|[ /-]|(?<=[^\W_])_(?=[^\W_])|(?<=\d)\.(?=\d))*")


def one_line(text: str) -> str:
    """Return the text with a space for each run of spaces and control characters."""
    return " ".join("".join(mark if mark.isprintable() else " " for mark in text).split())


def code(text: str) -> str:
    """Return a code span, whose fence is longer than any run of backticks inside it."""
    text = one_line(text) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    gap = " " * ("`" in text)
    return f"{fence}{gap}{text}{gap}{fence}"


def plain(text: str) -> str:
    """Return ordinary words as they are, and anything else as a code span."""
    return text if _INERT.fullmatch(text) else code(text)


def link(identifier: str) -> str:
    """Return a link to a model on the hub, or else its name as a code span."""
    if not is_hub_name(identifier):
        return code(identifier)
    return f"[{plain(identifier)}]({HUB}{identifier})"
