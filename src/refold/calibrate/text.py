"""The text of a calibration: plain, or JSON Lines with a `text` field."""

import json
import re

from refold.basics.errors import RefoldError
from refold.basics.sizes import format_size
from refold.containers.documents import refuse_impostor
from refold.storage.locate import Location, locate

_MOST_BYTES = 2**28
_EXCERPTS, _CHARACTERS_FOR_A_TOKEN = 64, 16  # several times what any tokenizer takes
_RECORD = re.compile(r'\s*\{\s*"[^\n]*\}[ \t]*(\n|$)')


def read_text(location: Location, flag: str, tokens: int) -> str:
    """Return the text, or excerpts from all over it if it has far more than so many tokens."""
    source = locate(location)
    where = f"{flag} {source.name}"
    if not source.file:
        raise RefoldError(f"{where}: is a folder. Name a text file.")
    blob = source.folder.open(source.file)
    if blob.size > _MOST_BYTES:
        raise RefoldError(f"{where}: is over the limit of {format_size(_MOST_BYTES)}.")
    refuse_impostor(blob)
    try:
        text = blob.read().decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise RefoldError(f"{where}: is not text in UTF-8. Save it in that encoding.")
    if source.file.lower().endswith((".jsonl", ".ndjson")) or _RECORD.match(text):
        lines = enumerate(text.split("\n"), 1)
        text = "\n\n".join(
            _text_of(line, f"{where}: line {n}") for n, line in lines if line.strip()
        )
    length, step = tokens * _CHARACTERS_FOR_A_TOKEN // _EXCERPTS, len(text) // _EXCERPTS
    if step <= length:
        return text
    return "\n\n".join(text[n * step : n * step + length] for n in range(_EXCERPTS))


def _text_of(line: str, where: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise RefoldError(f"{where} is not valid JSON, and the file is JSON Lines.") from None
    if not isinstance(record, dict) or not isinstance(text := record.get("text"), str):
        raise RefoldError(f"{where} has no `text` field that holds a string.")
    return text.encode(errors="replace").decode()  # a tokenizer refuses half a surrogate pair
