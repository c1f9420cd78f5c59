"""A model card: the few facts at the top of README.md, read and written."""

import re
import sys
from dataclasses import dataclass
from typing import Any

from refold.containers.documents import read_whole
from refold.model.cards.markdown import one_line
from refold.storage.blob import Blob
from refold.storage.public_names import public_form
from refold.tensors.notes import Notes

README = "README.md"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---", re.DOTALL)
_TOP_LEVEL_KEY = re.compile(r"^(?=[\w-]+[ \t]*:)", re.MULTILINE)
# Each field with its keys in a card. The first is the one that is written.
_TEXTS = {
    "name": "model_name name",
    "author": "model_creator author model_author",
    "license": "license",
    "license_name": "license_name",
    "license_link": "license_link",
    "task": "pipeline_tag",
}
_LISTS = {
    "base_models": "base_model base_models",
    "datasets": "datasets dataset",
    "languages": "language languages",
    "tags": "tags",
}
_WANTED = {key for keys in (*_TEXTS.values(), *_LISTS.values()) for key in keys.split()}


@dataclass(frozen=True)
class Card:
    name: str = ""  # for people; by default it follows from `identifier`
    identifier: str = ""  # its name on the hub, or else that of its folder
    author: str = ""
    license: str = ""
    license_name: str = ""
    license_link: str = ""
    task: str = ""
    base_models: tuple[str, ...] = ()
    datasets: tuple[str, ...] = ()
    languages: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()  # the identifiers of those that `--lora` merged
    averaged: tuple[str, ...] = ()  # and of the models of `--average`


def read_card(blob: Blob, notes: Notes) -> Card:
    stated = _front_matter(blob, notes)

    def values(keys: str) -> tuple[str, ...]:
        value: object = next((stated[key] for key in keys.split() if stated.get(key)), [])
        items = value if isinstance(value, list) else [value]
        return tuple(item for item in items if isinstance(item, str) and item not in ("", "null"))

    fields: dict[str, Any] = {field: ", ".join(values(keys)) for field, keys in _TEXTS.items()}
    fields |= {field: values(keys) for field, keys in _LISTS.items()}
    for field in ("base_models", "datasets"):  # a trainer writes the paths that it was given
        fields[field] = tuple(filter(None, map(public_form, fields[field])))
    return Card(**fields)


def _front_matter(blob: Blob, notes: Notes) -> dict[str, Any]:
    """Return a card's front matter.

    Each key is parsed alone, since a table of results takes a second and may be malformed.
    """
    import yaml

    text = read_whole(blob).decode("utf-8-sig", "replace").replace("\r\n", "\n")
    match, stated = _FRONT_MATTER.match(text), {}
    for block in _TOP_LEVEL_KEY.split(match[1]) if match else ():
        if (key := block.partition(":")[0].strip()) in _WANTED:
            try:  # this loader makes only text, so Norwegian's `no` is not false
                stated[key] = yaml.load(block.expandtabs(2), yaml.BaseLoader)[key]
            except (yaml.YAMLError, RecursionError, TypeError, KeyError):
                notes.add("warning", f"{blob.name}: `{key}` is not valid YAML, and is left out.")
    return stated


def card_file(card: Card, relation: str | None, body: str, library: str = "") -> Blob:
    """Return a README.md. `relation` is the hub's word for how it came from its base models."""
    import yaml

    stated: dict[str, Any] = {"library_name": library}
    for field, keys in _TEXTS.items():
        stated[keys.split()[0]] = one_line(getattr(card, field))
    for field, keys in _LISTS.items():
        stated[keys.split()[0]] = [one_line(item) for item in getattr(card, field)]
    stated["base_model_relation"] = card.base_models and relation
    stated = {key: value for key, value in stated.items() if value}
    front = yaml.safe_dump(stated, allow_unicode=True, sort_keys=False, width=sys.maxsize)
    front = front if stated else ""
    return Blob.holding(f"---\n{front}---\n\n{body}\n".encode(errors="replace"), README)
