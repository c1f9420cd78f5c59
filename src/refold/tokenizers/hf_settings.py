"""What the small files beside a vocabulary say: added tokens, their names, and chat templates."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from refold.containers.documents import Document, read_json, read_whole
from refold.containers.wrapper_names import rename_state
from refold.storage.blob import Blob

EDGES = ("single_word", "lstrip", "rstrip")
TEMPLATE_FILE = "chat_template.jinja"
_EXTRA_TEMPLATES = "additional_chat_templates/"


class AddedToken(NamedTuple):
    number: int
    text: str
    special: bool = False
    edges: tuple[str, ...] = ()
    binding: bool = False  # it overrides SentencePiece's own type


def document(files: Mapping[str, Blob], name: str) -> Document:
    """Parse a JSON file, or return nothing if it is absent."""
    return read_json(files[name]) if name in files else {}


def read_settings(files: Mapping[str, Blob]) -> Document:
    return document(files, "special_tokens_map.json") | document(files, "tokenizer_config.json")


def token_text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def added_tokens(
    files: Mapping[str, Blob], outline: Document, settings: Document
) -> Iterator[AddedToken]:
    """Yield the added tokens of each file that lists some, the file with the last word last."""
    for text, number in document(files, "added_tokens.json").items():
        yield AddedToken(number, text)
    for token in outline.get("added_tokens") or ():
        yield _parse_added_token(token["id"], token, binding=False)
    for number, token in (settings.get("added_tokens_decoder") or {}).items():
        yield _parse_added_token(int(number), token, binding=True)


def _parse_added_token(number: int, token: Document, binding: bool) -> AddedToken:
    edges = tuple(filter(token.get, EDGES))
    return AddedToken(number, token["content"], bool(token.get("special")), edges, binding)


def chat_templates(files: Mapping[str, Blob], settings: Document) -> dict[str, str]:
    """Return the templates by name. Files of their own win, as they do in transformers."""
    stated = settings.get("chat_template")
    stated = stated or document(files, "chat_template.json").get("chat_template") or []
    templates = {"default": stated} if isinstance(stated, str) else {}
    templates = templates or {entry["name"]: entry["template"] for entry in stated}
    for name, blob in files.items():
        if name == TEMPLATE_FILE:
            templates["default"] = read_whole(blob).decode()
        elif name.startswith(_EXTRA_TEMPLATES) and name.endswith(".jinja"):
            templates[name[len(_EXTRA_TEMPLATES) : -len(".jinja")]] = read_whole(blob).decode()
    names = {name: re.sub(r"[^A-Za-z0-9]", "_", name) for name in templates}
    return rename_state(templates, names, "The chat templates")
